"""Kalman recursions for states whose stationary covariance is the identity.

    state[t] = T state[t - 1] + N(0, I - T Tᵀ),   values[t] = H[t] state[t] + noise

The filter tracks M, the part of the states' covariance that earlier rows explain, so it needs no
process noise and tiny gaps do no harm. The processes are reversible: `Tᵀ = D T D`, where D has
alternating signs, and H reads only the first state of each block. So one recursion serves both
directions of time.

A `System` is the tuple of:

- `T` and `gap`: the transition into row t is `T[gap[t]]`, whose blocks are at most 3 wide;
- `steps`: the time from the row before;
- `H` (n, K, s), with n = 1 where it is the same for all rows;
- `states` and `latents`, which, like `columns`, only carry their lengths. A tuple's length is known
  to the compiler, which then unrolls the loops; with arrays, one compiled version serves all sizes.

Vectors are (n, K, c), and the loops run over packs of their c columns.
"""

from collections.abc import Sized

import numpy as np

from skgprn._arrays import Array
from skgprn._jit import jit
from skgprn._solvers.markov.simd import (
    STACK_ROWS,
    WIDTH,
    add_up,
    fma,
    get,
    load,
    put,
    scratch,
    store,
    zeros,
)

System = tuple[Array, Array, Array, Array, Sized, Sized]

# Rows between restorings of symmetry. Observations do not correct the asymmetry that rounding
# leaves in M and N, and with several latents that of N grows from row to row.
_DRIFT = 32


def can_unroll(n_states: int, n_latents: int) -> bool:
    """Say whether the lengths may be tuples: all scratch arrays then have to fit on the stack."""
    return max(n_states, n_latents) <= WIDTH and n_states * max(n_latents, 3) <= STACK_ROWS


@jit
def run_filter(
    system: System,
    noise: Array,
    explained: Array,
    gains: Array,
    inverses: Array,
    determinants: Array,
) -> None:
    """Fill in M before each row, the gains, and the innovations' inverses and determinants."""
    T, gap, _, H, states, latents = system
    s, K = len(states), len(latents)
    M, half, V, F = scratch(s, states), scratch(s, states), scratch(K, states), scratch(K, latents)
    signs = scratch(1, states)
    for i in range(s):
        signs[0, i] = 1 - 2 * (i % 2)
    for t in range(len(gap)):
        g, h, e = gap[t], min(t, len(H) - 1), min(t, len(explained) - 1)
        for c in range(0, s, WIDTH):
            for i in range(s):
                pack = zeros()
                for m in range(max(i - 2, 0), min(i + 3, s)):
                    pack = fma(T[g, i, m], get(M, (m, c)), pack)
                put(half, (i, c), fma(pack, get(signs, (0, c)), 0.0))
        for c in range(0, s, WIDTH):
            for i in range(s):
                pack = zeros()
                for m in range(max(c - 2, 0), min(c + WIDTH + 2, s)):
                    pack = fma(half[i, m], load(T, (g, m, c)), pack)
                pack = fma(pack, get(signs, (0, c)), 0.0)
                put(M, (i, c), pack)
                store(explained, (e, i, c), pack)
        for i in range(s if t % _DRIFT == 0 else 0):
            for j in range(i):
                M[j, i] = M[i, j]
        for k in range(K):
            for c in range(0, s, WIDTH):
                pack = load(H, (h, k, c))
                for j in range(s):
                    pack = fma(-H[h, k, j], get(M, (j, c)), pack)
                put(V, (k, c), pack)
            for m in range(k + 1):
                pack = zeros()
                for c in range(0, s, WIDTH):
                    pack = fma(load(H, (h, m, c)), get(V, (k, c)), pack)
                F[k, m] = F[m, k] = noise[t, k, m] + add_up(pack)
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
            for c in range(0, s, WIDTH):
                pack = zeros()
                for m in range(K):
                    pack = fma(F[k, m], get(V, (m, c)), pack)
                store(gains, (t, k, c), pack)
                for i in range(s):
                    put(M, (i, c), fma(V[k, i], pack, get(M, (i, c))))


@jit
def solve(
    system: System, gains: Array, inverses: Array, columns: Sized, vectors: Array, out: Array
) -> None:
    """Write C⁻¹ vectors: innovations forwards, then smoothed disturbances backwards.

    `out` may be `vectors`.
    """
    T, gap, _, H, states, latents = system
    s, K, width = len(states), len(latents), len(columns)
    state, moved, innovation = scratch(s, columns), scratch(s, columns), scratch(K, columns)
    for t in range(len(gap)):
        g, h = gap[t], min(t, len(H) - 1)
        for c in range(0, width, WIDTH):
            for i in range(s):
                pack = zeros()
                for j in range(max(i - 2, 0), min(i + 3, s)):
                    pack = fma(T[g, i, j], get(moved, (j, c)), pack)
                put(state, (i, c), pack)
            for k in range(K):
                pack = load(vectors, (t, k, c))
                for i in range(s):
                    pack = fma(-H[h, k, i], get(state, (i, c)), pack)
                put(innovation, (k, c), pack)
            for i in range(s):
                pack = get(state, (i, c))
                for k in range(K):
                    pack = fma(gains[t, k, i], get(innovation, (k, c)), pack)
                put(moved, (i, c), pack)
            for k in range(K):
                pack = zeros()
                for m in range(K):
                    pack = fma(inverses[t, k, m], get(innovation, (m, c)), pack)
                store(out, (t, k, c), pack)
    moved = scratch(s, columns)
    for t in range(len(gap) - 1, -1, -1):
        g, h = gap[t], min(t, len(H) - 1)
        for c in range(0, width, WIDTH):
            for k in range(K):
                pack = load(out, (t, k, c))
                for i in range(s):
                    pack = fma(-gains[t, k, i], get(moved, (i, c)), pack)
                put(innovation, (k, c), pack)
            for k in range(K):
                store(out, (t, k, c), get(innovation, (k, c)))
            for i in range(s):
                pack = get(moved, (i, c))
                for k in range(K):
                    pack = fma(H[h, k, i], get(innovation, (k, c)), pack)
                put(state, (i, c), pack)
            for i in range(s):
                pack = zeros()
                for j in range(max(i - 2, 0), min(i + 3, s)):
                    pack = fma(T[g, j, i], get(state, (j, c)), pack)
                put(moved, (i, c), pack)


@jit
def run_information(
    system: System, explained: Array, gains: Array, inverses: Array, results: tuple
) -> None:
    """Run the filter's adjoint for -½ log |C|.

    Fills in the information N that rows t onwards hold about the state, and the blocks of C⁻¹.
    Adds the gradients in H and in the tridiagonal drift matrix, for changes that commute with it.
    """
    information, precision, by_H, by_drift = results
    T, gap, steps, H, states, latents = system
    s, K = len(states), len(latents)
    N, half, NG, E = scratch(s, states), scratch(s, states), scratch(K, states), scratch(K, states)
    drift, loads = scratch(3 * s, states), scratch(K, states)
    for t in range(len(gap) - 1, -1, -1):
        g, h, e = gap[t], min(t, len(H) - 1), min(t, len(information) - 1)
        for k in range(K):
            for c in range(0, s, WIDTH):
                pack = zeros()
                for j in range(s):
                    pack = fma(gains[t, k, j], get(N, (j, c)), pack)
                put(NG, (k, c), pack)
                put(E, (k, c), fma(-1.0, pack, 0.0))
            for m in range(K):
                pack = zeros()
                for c in range(0, s, WIDTH):
                    pack = fma(load(gains, (t, m, c)), get(NG, (k, c)), pack)
                precision[t, k, m] = total = inverses[t, k, m] + add_up(pack)
                for c in range(0, s, WIDTH):
                    put(E, (k, c), fma(total, load(H, (h, m, c)), get(E, (k, c))))
        for k in range(K):
            for c in range(0, s, WIDTH):
                own, seen = get(E, (k, c)), load(H, (h, k, c))
                pack = fma(-1.0, own, get(loads, (k, c)))
                for i in range(s):
                    pack = fma(E[k, i], load(explained, (t, i, c)), pack)
                    put(N, (i, c), fma(-NG[k, i], seen, fma(H[h, k, i], own, get(N, (i, c)))))
                if t == h:
                    store(by_H, (h, k, c), pack)
                else:
                    put(loads, (k, c), pack)
        for c in range(0, s, WIDTH):
            for i in range(s):
                store(information, (e, i, c), get(N, (i, c)))
                own = fma(steps[t], get(N, (i, c)), 0.0)
                for j in range(max(i - 1, 0), min(i + 2, s)):
                    place = 2 * i + j, 0
                    put(drift, place, fma(own, load(explained, (t, j, c)), get(drift, place)))
                pack = zeros()
                for m in range(max(i - 2, 0), min(i + 3, s)):
                    pack = fma(T[g, m, i], get(N, (m, c)), pack)
                put(half, (i, c), pack)
        for c in range(0, s, WIDTH):
            for i in range(s):
                pack = zeros()
                for m in range(max(c - 2, 0), min(c + WIDTH + 2, s)):
                    pack = fma(half[i, m], load(T, (g, m, c)), pack)
                put(N, (i, c), pack)
        for i in range(s if K > 1 or t % _DRIFT == 0 else 0):
            for j in range(i):
                N[j, i] = N[i, j]
    for i in range(s):
        for j in range(max(i - 1, 0), min(i + 2, s)):
            by_drift[i, j] += add_up(get(drift, (2 * i + j, 0)))


@jit
def quadratic_gradient(
    system: System,
    columns: Sized,
    vectors: Array,
    weight: float,
    backward: bool,
    by_H: Array,
    by_drift: Array,
) -> None:
    """Add `weight` times half the gradients of `Σ vᵀ C v`, from the rows on one side of each row.

    `state` sums what those rows say, and `lagged` weighs each by how long ago it was.
    """
    T, gap, steps, H, states, latents = system
    s, K, n, width = len(states), len(latents), len(gap), len(columns)
    state, lagged = scratch(s, columns), scratch(s, columns)
    moved, later = scratch(s, columns), scratch(s, columns)
    drift, loads = scratch(3 * s, columns), scratch(K * s, columns)
    for count in range(n):
        t = n - 1 - count if backward else count
        step = min(t + 1, n - 1) if backward else t
        g, h = gap[step], min(t, len(H) - 1)
        for c in range(0, width, WIDTH):
            for i in range(s):
                pack, lag = zeros(), zeros()
                for j in range(max(i - 2, 0), min(i + 3, s)):
                    pack = fma(T[g, i, j], get(state, (j, c)), pack)
                    lag = fma(T[g, i, j], get(lagged, (j, c)), lag)
                put(moved, (i, 0), pack)
                put(later, (i, 0), fma(steps[step], pack, lag))
            for i in range(s):
                pack = zeros()
                for k in range(K):
                    pack = fma(H[h, k, i], load(vectors, (t, k, c)), pack)
                put(state, (i, c), fma(1.0, pack, get(moved, (i, 0))))
                put(lagged, (i, c), get(later, (i, 0)))
                for j in range(max(i - 1, 0), min(i + 2, s)):
                    place = 2 * i + j, 0
                    put(drift, place, fma(pack, get(later, (j, 0)), get(drift, place)))
                pack = fma(0.5, pack, get(moved, (i, 0)))  # each side counts half of the own row
                for k in range(K):
                    place = k * s + i, 0
                    put(loads, place, fma(load(vectors, (t, k, c)), pack, get(loads, place)))
        if len(H) > 1 or count == n - 1:
            for k in range(K):
                for i in range(s):
                    by_H[h, k, i] += weight * add_up(get(loads, (k * s + i, 0)))
                    put(loads, (k * s + i, 0), zeros())
    for i in range(s):
        for j in range(max(i - 1, 0), min(i + 2, s)):
            by_drift[i, j] += 0.5 * weight * add_up(get(drift, (2 * i + j, 0)))


@jit
def carry(
    given: tuple, backward: bool, saved: Array, stride: int, counts: Array, loads: Array, out: Array
) -> None:
    """Add `loads[:, :, q]` times the state that sums `Hᵀ vectors` over `counts[q]` rows to out[q].

    `given` is T, `gap`, H and the vectors. The rows are the first, or the last if `backward`.
    `saved[b]` is that state for `b stride` rows.
    """
    T, gap, H, vectors = given
    (n, K, width), s, done = vectors.shape, T.shape[1], -1
    state, moved = scratch(s, saved[0, 0]), scratch(s, saved[0, 0, :1])
    for q in range(len(counts)):
        if not done <= counts[q] < done + stride or done < 0:
            b = min(counts[q] // stride, len(saved) - 1)
            done = b * stride
            for i in range(s):
                for c in range(0, width, WIDTH):
                    put(state, (i, c), load(saved, (b, i, c)))
        for count in range(done, counts[q]):
            t = n - 1 - count if backward else count
            g, h = gap[min(t + 1, n - 1) if backward else t], min(t, len(H) - 1)
            for c in range(0, width, WIDTH):
                for i in range(s):
                    pack = zeros()
                    for k in range(K):
                        pack = fma(H[h, k, i], load(vectors, (t, k, c)), pack)
                    for j in range(max(i - 2, 0), min(i + 3, s)):
                        pack = fma(T[g, i, j], get(state, (j, c)), pack)
                    put(moved, (i, 0), pack)
                for i in range(s):
                    put(state, (i, c), get(moved, (i, 0)))
        done, own = counts[q], min(q, loads.shape[2] - 1)
        for c in range(0, width, WIDTH):
            for k in range(len(loads)):
                pack = load(out, (q, k, c))
                for i in range(s):
                    pack = fma(loads[k, i, own], get(state, (i, c)), pack)
                store(out, (q, k, c), pack)


@jit
def propagate(
    system: System, inputs: Array, vector: Array, before: Array, after: Array, by_drift: Array
) -> None:
    """Carry `inputs` (n, s) forwards and `Hᵀ vector` (n, K) backwards through the transitions.

    `before[t]` sums the inputs of earlier rows; `after[t]` sums row t and the later ones. Adds
    the gradient of `vectorᵀ H (before + inputs)` in the drift matrix.
    """
    T, gap, steps, H, states, latents = system
    s, K = len(states), len(latents)
    state = np.zeros(s)
    for t in range(len(gap)):
        for i in range(s):
            total = 0.0
            for j in range(max(i - 2, 0), min(i + 3, s)):
                total += T[gap[t], i, j] * state[j]
            before[t, i] = total
        for i in range(s):
            state[i] = before[t, i] + inputs[t, i]
    state = np.zeros(s)
    for t in range(len(gap) - 1, -1, -1):
        h = min(t, len(H) - 1)
        for i in range(s):
            total = state[i]
            for k in range(K):
                total += H[h, k, i] * vector[t, k]
            after[t, i] = total
            for j in range(max(i - 1, 0), min(i + 2, s)):
                by_drift[i, j] += steps[t] * total * before[t, j]
        for i in range(s):
            total = 0.0
            for j in range(max(i - 2, 0), min(i + 3, s)):
                total += T[gap[t], j, i] * after[t, j]
            state[i] = total
