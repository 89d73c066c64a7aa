"""Vectors of 4 or 8 float64 values, for loops whose running sums must stay in registers.

LLVM vectorizes only innermost loops, which forces a matrix product through memory. It does map
these types to whatever vector registers the machine has. Loads and stores are not bounds-checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from hatmatrix.engine.kernels.jit import intrinsic

LANES = 8
_INDEX = ir.IntType(32)


class _VectorType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"hatmatrix_vector{width}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.DoubleType(), vector.width))


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any, vector: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    entry = cgutils.get_item_pointer(context, builder, signature.args[0], array, arguments[1:3])
    return builder.bitcast(entry, context.get_value_type(vector).as_pointer())


def _emit_multiply_add(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    total, left, right = arguments
    if left.type != right.type:
        undefined = ir.Constant(right.type, ir.Undefined)
        mask = ir.VectorType(_INDEX, right.type.count)([0] * right.type.count)
        left = builder.shuffle_vector(
            builder.insert_element(undefined, left, _INDEX(0)), undefined, mask
        )
    product = builder.fmul(left, right, flags=("contract",))
    return builder.fadd(total, product, flags=("contract",))


def _define_constructors(width: int) -> tuple[Any, Any]:
    """Return intrinsics for a vector of zeros, and for ``array[row, start : start + width]``."""
    vector = _VectorType(width)

    def make_zeros(typing_context: Any) -> Any:
        return vector(), lambda *_: ir.VectorType(ir.DoubleType(), width)([0.0] * width)

    def load_vector(typing_context: Any, array: Any, row: Any, start: Any) -> Any:
        def emit_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address = _emit_address(context, builder, signature, arguments, vector)
            return builder.load(address, align=8)

        return vector(array, types.intp, types.intp), emit_load

    return intrinsic(make_zeros), intrinsic(load_vector)


zeros, load = _define_constructors(LANES)
zeros4, load4 = _define_constructors(4)


@intrinsic
def store(typing_context: Any, array: Any, row: Any, start: Any, vector: Any) -> Any:
    def emit_store(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_address(context, builder, signature, arguments, vector)
        builder.store(arguments[3], address, align=8)

    return types.void(array, types.intp, types.intp, vector), emit_store


@intrinsic
def add_scaled(typing_context: Any, total: Any, scalar: Any, vector: Any) -> Any:
    """Return ``total + scalar * vector``."""
    return vector(vector, types.float64, vector), _emit_multiply_add


@intrinsic
def add_product(typing_context: Any, total: Any, left: Any, right: Any) -> Any:
    """Return ``total + left * right``, lane by lane."""
    return total(total, total, total), _emit_multiply_add


@intrinsic
def to_tuple(typing_context: Any, vector: Any) -> Any:
    def emit_tuple(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = [builder.extract_element(arguments[0], _INDEX(k)) for k in range(vector.width)]
        return context.make_tuple(builder, signature.return_type, lanes)

    return types.UniTuple(types.float64, vector.width)(vector), emit_tuple


@intrinsic
def to_pointer(typing_context: Any, address: Any) -> Any:
    def emit_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), emit_pointer


@intrinsic
def prefetch(typing_context: Any, array: Any, row: Any, start: Any) -> Any:
    """Start to load the cache line of ``array[row, start]``."""

    def emit_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _emit_address(context, builder, signature, arguments, types.uint8)
        declaration = ir.FunctionType(ir.VoidType(), [address.type, _INDEX, _INDEX, _INDEX])
        function = cgutils.get_or_insert_function(builder.module, declaration, "llvm.prefetch.p0")
        builder.call(function, [address, _INDEX(0), _INDEX(3), _INDEX(1)])

    return types.void(array, types.intp, types.intp), emit_prefetch
