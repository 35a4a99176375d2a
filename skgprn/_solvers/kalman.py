"""Kalman recursions for states whose stationary covariance is the identity.

Row t sees `H[t] state`; H has one entry in all where it does not change. The step into row t is
`T[gap[t]]`, whose blocks are at most 3 wide. The filter tracks M, the part of the states'
covariance that earlier rows explain, so it needs no process noise and tiny gaps do no harm.

`states` and `latents` only carry their lengths. A tuple's length is known to the compiler, which
then unrolls the loops; an array's is not, so one compiled version serves every size.
"""

from collections.abc import Sized
from typing import Any

import numpy as np
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from skgprn._jit import jit
from skgprn._runtime import Array


@intrinsic
def _on_stack(context: Any, rows: Any, columns: Any) -> Any:
    def allocate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        memory = cgutils.alloca_once(
            builder, context.get_data_type(types.float64), len(rows) * len(columns)
        )
        cgutils.memset(
            builder, memory, context.get_constant(types.intp, 8 * len(rows) * len(columns)), 0
        )
        return memory

    return types.CPointer(types.float64)(rows, columns), allocate


def _scratch(rows: Any, columns: Any) -> Any:
    """Return zeros; for tuples on the stack, from where the compiler moves them to registers."""
    return np.zeros((len(rows), len(columns)))


@overload(_scratch, inline="always")
def _choose_scratch(rows: Any, columns: Any) -> Any:
    def on_stack(rows: Any, columns: Any) -> Any:
        return carray(_on_stack(rows, columns), (len(rows), len(columns)))  # type: ignore

    return on_stack if isinstance(columns, types.BaseTuple) else _scratch


@jit
def run_filter(
    T: Array, gap: Array, H: Array, noise: Array, states: Sized, latents: Sized,
    explained: Array, gains: Array, inverses: Array, determinants: Array,
) -> None:  # fmt: skip
    """Fill in M before each row, the gains, and the innovations' inverses and determinants."""
    s, K = len(states), len(latents)
    M, half = _scratch(states, states), _scratch(states, states)
    V, F = _scratch(latents, states), _scratch(latents, latents)
    for t in range(len(gap)):
        g, h, e = gap[t], min(t, len(H) - 1), min(t, len(explained) - 1)
        for i in range(s):
            for j in range(s):
                total = 0.0
                for m in range(max(i - 2, 0), min(i + 3, s)):
                    total += T[g, i, m] * M[m, j]
                half[i, j] = total
        for i in range(s):
            for j in range(i + 1):
                total = 0.0
                for m in range(max(j - 2, 0), min(j + 3, s)):
                    total += half[i, m] * T[g, j, m]
                M[i, j] = M[j, i] = explained[e, i, j] = explained[e, j, i] = total
        for k in range(K):
            for i in range(s):
                total = H[h, k, i]
                for j in range(s):
                    total -= M[i, j] * H[h, k, j]
                V[k, i] = total
            for m in range(k + 1):
                total = noise[t, k, m]
                for i in range(s):
                    total += H[h, m, i] * V[k, i]
                F[k, m] = F[m, k] = total
        determinant = 1.0
        for k in range(K):  # Gauss-Jordan inversion in place
            determinant *= max(F[k, k], 0.0)
            scale, F[k, k] = 1.0 / F[k, k], 1.0
            for j in range(K):
                F[k, j] *= scale
            for i in range(K):
                if i != k:
                    scale, F[i, k] = F[i, k], 0.0
                    for j in range(K):
                        F[i, j] -= scale * F[k, j]
        determinants[t] = determinant
        for k in range(K):
            for m in range(K):
                inverses[t, k, m] = F[k, m]
            for i in range(s):
                total = 0.0
                for m in range(K):
                    total += F[k, m] * V[m, i]
                gains[t, k, i] = total
                for j in range(s):
                    M[i, j] += total * V[k, j]


@jit
def solve(
    T: Array, gap: Array, H: Array, gains: Array, inverses: Array, states: Sized, latents: Sized,
    vectors: Array, out: Array,
) -> None:  # fmt: skip
    """Write C⁻¹ vectors: innovations forwards, then smoothed disturbances backwards."""
    s, K = len(states), len(latents)
    state, moved = _scratch((0,), states)[0], _scratch((0,), states)[0]
    innovation = _scratch((0,), latents)[0]
    for c in range(len(vectors)):
        for i in range(s):
            moved[i] = 0.0
        for t in range(len(gap)):
            g, h = gap[t], min(t, len(H) - 1)
            for i in range(s):
                total = 0.0
                for j in range(max(i - 2, 0), min(i + 3, s)):
                    total += T[g, i, j] * moved[j]
                state[i] = total
            for k in range(K):
                total = vectors[c, t, k]
                for i in range(s):
                    total -= H[h, k, i] * state[i]
                innovation[k] = total
            for i in range(s):
                total = state[i]
                for k in range(K):
                    total += gains[t, k, i] * innovation[k]
                moved[i] = total
            for k in range(K):
                total = 0.0
                for m in range(K):
                    total += inverses[t, k, m] * innovation[m]
                out[c, t, k] = total
        for i in range(s):
            moved[i] = 0.0
        for t in range(len(gap) - 1, -1, -1):
            g, h = gap[t], min(t, len(H) - 1)
            for k in range(K):
                total = out[c, t, k]
                for i in range(s):
                    total -= gains[t, k, i] * moved[i]
                out[c, t, k] = innovation[k] = total
            for i in range(s):
                total = moved[i]
                for k in range(K):
                    total += H[h, k, i] * innovation[k]
                state[i] = total
            for i in range(s):
                total = 0.0
                for j in range(max(i - 2, 0), min(i + 3, s)):
                    total += T[g, j, i] * state[j]
                moved[i] = total


@jit
def run_information(
    T: Array, gap: Array, steps: Array, H: Array, explained: Array, gains: Array, inverses: Array,
    states: Sized, latents: Sized, information: Array, precision: Array, by_H: Array,
    by_drift: Array,
) -> None:  # fmt: skip
    """Run the filter's adjoint for -½ log |C|.

    Fills in the information N that rows t onwards hold about the state, and the blocks of C⁻¹.
    Adds the gradients in H and in the tridiagonal drift matrix, for changes that commute with it.
    """
    s, K = len(states), len(latents)
    N, half = _scratch(states, states), _scratch(states, states)
    NG, E = _scratch(latents, states), _scratch(latents, states)
    for t in range(len(gap) - 1, -1, -1):
        g, h, e = gap[t], min(t, len(H) - 1), min(t, len(information) - 1)
        for k in range(K):
            for i in range(s):
                total = 0.0
                for j in range(s):
                    total += N[i, j] * gains[t, k, j]
                NG[k, i], E[k, i] = total, -total
            for m in range(K):
                total = inverses[t, k, m]
                for i in range(s):
                    total += gains[t, m, i] * NG[k, i]
                precision[t, k, m] = total
                for i in range(s):
                    E[k, i] += total * H[h, m, i]
        for k in range(K):
            for i in range(s):
                total = -E[k, i]
                for j in range(s):
                    total += E[k, j] * explained[t, i, j]
                    N[i, j] += H[h, k, i] * E[k, j] - NG[k, i] * H[h, k, j]
                by_H[h, k, i] += total
        for i in range(s):
            for j in range(max(i - 1, 0), min(i + 2, s)):
                total = 0.0
                for m in range(s):
                    total += N[i, m] * explained[t, j, m]
                by_drift[i, j] += steps[t] * total
            for j in range(s):
                information[e, i, j] = N[i, j]
                total = 0.0
                for m in range(max(i - 2, 0), min(i + 3, s)):
                    total += T[g, m, i] * N[m, j]
                half[i, j] = total
        for i in range(s):
            for j in range(i + 1):
                total = 0.0
                for m in range(max(j - 2, 0), min(j + 3, s)):
                    total += half[i, m] * T[g, m, j]
                N[i, j] = N[j, i] = total


@jit
def propagate(
    T: Array, gap: Array, steps: Array, H: Array, states: Sized, latents: Sized,
    inputs: Array, vector: Array, sign: float, before: Array, after: Array, by_drift: Array,
) -> None:  # fmt: skip
    """Carry `inputs` (n, s) forwards and `Hᵀ vector` backwards through the transitions.

    `before[t]` sums the inputs of earlier rows; `after[t]` sums row t and the later ones. Adds
    `sign` times the gradient of `vectorᵀ H (before + inputs)` in the drift matrix.
    """
    s, K = len(states), len(latents)
    state, drift = _scratch((0,), states)[0], _scratch(states, states)
    for t in range(len(gap)):
        for i in range(s):
            total = 0.0
            for j in range(max(i - 2, 0), min(i + 3, s)):
                total += T[gap[t], i, j] * state[j]
            before[t, i] = total
        for i in range(s):
            state[i] = before[t, i] + inputs[t, i]
    for i in range(s):
        state[i] = 0.0
    for t in range(len(gap) - 1, -1, -1):
        h = min(t, len(H) - 1)
        for i in range(s):
            total = state[i]
            for k in range(K):
                total += H[h, k, i] * vector[t, k]
            after[t, i] = total
            for j in range(max(i - 1, 0), min(i + 2, s)):
                drift[i, j] += steps[t] * total * before[t, j]
        for i in range(s):
            total = 0.0
            for j in range(max(i - 2, 0), min(i + 3, s)):
                total += T[gap[t], j, i] * after[t, j]
            state[i] = total
    for i in range(s):
        for j in range(s):
            by_drift[i, j] += sign * drift[i, j]
