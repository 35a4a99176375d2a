"""Packs of eight numbers, for jitted loops that are too short for the compiler to vectorise.

An index is a tuple whose last entry is the pack's first column, in a C-ordered array of floats.
`load` and `store` stop at the end of the row. `get` and `put` are quicker, and need padded rows.
Numba's cache does not notice an edit here: delete it by hand.
"""

from collections.abc import Callable, Sized
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, config, extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from skgprn._arrays import Array

WIDTH = 8  # doubles in a cache line, and in the widest vector register
STACK_ROWS = 24  # packs in one scratch array, about as many as there are registers
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_INT = ir.IntType(32)
_FLAGS = ("contract", "nsz")


class _Pack(types.Type):
    pass


@register_model(_Pack)
class _PackModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_pack = _Pack("pack")


def intrinsic(plain: Callable[..., Any] | None) -> Callable[..., Any]:
    """Decorate a generator of code. Under NUMBA_DISABLE_JIT=1, `plain` runs in its place."""
    return (lambda _: plain) if config.DISABLE_JIT else extending.intrinsic  # type: ignore[attr-defined]


def _plain_load(array: Array, index: tuple[int, ...]) -> Array:
    pack, part = np.zeros(WIDTH), array[index[:-1]][index[-1] :][:WIDTH]
    pack[: len(part)] = part
    return pack


def _plain_store(array: Array, index: tuple[int, ...], pack: Array) -> None:
    part = array[index[:-1]][index[-1] :][:WIDTH]
    part[:] = pack[: len(part)]


def _broadcast(builder: Any, value: Any) -> Any:
    if value.type == _VECTOR:
        return value
    first = builder.insert_element(ir.VectorType(value.type, WIDTH)(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, WIDTH)(None))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any]:
    """Return a pack's address, and the mask of its entries that lie within the row."""
    kind, index_kinds = signature.args[:2]
    assert kind.layout == "C" and kind.dtype == types.float64
    array = context.make_array(kind)(context, builder, arguments[0])
    pairs = zip(cgutils.unpack_tuple(builder, arguments[1]), index_kinds, strict=True)
    index = [context.cast(builder, value, own, types.intp) for value, own in pairs]
    first = cgutils.get_item_pointer(context, builder, kind, array, index)
    left = builder.sub(builder.extract_value(array.shape, kind.ndim - 1), index[-1])
    places = ir.VectorType(left.type, WIDTH)([left.type(i) for i in range(WIDTH)])
    mask = builder.icmp_signed("<", places, _broadcast(builder, left))
    return builder.bitcast(first, _VECTOR.as_pointer()), mask


def _call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, arguments, **options)


@intrinsic(_plain_load)
def load(typing: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, mask = _address(context, builder, signature, arguments)
        name = f"masked.load.v{WIDTH}f64.p0"
        return _call(builder, name, _VECTOR, address, _INT(8), mask, _VECTOR(None))

    return _pack(array, index), build


@intrinsic(_plain_store)
def store(typing: Any, array: Any, index: Any, pack: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, mask = _address(context, builder, signature, arguments)
        name = f"masked.store.v{WIDTH}f64.p0"
        _call(builder, name, ir.VoidType(), arguments[2], address, _INT(8), mask)

    return types.void(array, index, pack), build


@intrinsic(_plain_load)
def get(typing: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments)[0], align=8)

    return _pack(array, index), build


@intrinsic(_plain_store)
def put(typing: Any, array: Any, index: Any, pack: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments)[0], align=8)

    return types.void(array, index, pack), build


@intrinsic(lambda a, b, c: a * b + c + np.zeros(WIDTH))
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Return the pack `a b + c`. Each argument is a pack or a float."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b, c = (_broadcast(builder, argument) for argument in arguments)
        return builder.fadd(builder.fmul(a, b, flags=_FLAGS), c, flags=_FLAGS)

    return _pack(a, b, c), build


@intrinsic(lambda: np.zeros(WIDTH))
def zeros(typing: Any) -> Any:
    return _pack(), lambda *_: _VECTOR(None)


@intrinsic(np.sum)
def add_up(typing: Any, pack: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name, zero = f"vector.reduce.fadd.v{WIDTH}f64", ir.DoubleType()(0.0)
        return _call(builder, name, zero.type, zero, arguments[0], fastmath=("reassoc", "nsz"))

    return types.float64(pack), build


@intrinsic(None)
def _on_stack(typing: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        memory = cgutils.alloca_once(builder, ir.ArrayType(_VECTOR, STACK_ROWS))
        cgutils.memset(builder, memory, _INT(8 * WIDTH * STACK_ROWS), 0)
        return builder.bitcast(memory, ir.DoubleType().as_pointer())

    return types.CPointer(types.float64)(), build


def scratch(rows: int, columns: Sized) -> Array:
    """Return zeros, with rows padded to whole packs and aligned so that none spans cache lines.

    If `columns` is a tuple, they are on the stack, from where the compiler moves them to registers.
    They must then fit in `STACK_ROWS` packs of one row each.
    """
    width = -(-len(columns) // WIDTH) * WIDTH
    flat = np.zeros(rows * width + WIDTH)
    first = -np.intp(flat.ctypes.data // 8) % WIDTH
    return flat[first : first + rows * width].reshape(rows, width)


@overload(scratch, inline="always", strict=False)
def _stack_scratch(rows: Any, columns: Any) -> Any:
    in_registers = isinstance(columns, types.BaseTuple)
    return (lambda rows, columns: carray(_on_stack(), (rows, WIDTH))) if in_registers else None


@overload(scratch, strict=False)
def _heap_scratch(rows: Any, columns: Any) -> Any:
    return None if isinstance(columns, types.BaseTuple) else scratch
