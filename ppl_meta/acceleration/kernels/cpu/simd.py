"""Float32 vectors for Numba, which otherwise cannot keep a running sum of vectors in registers."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable


class SimdVectorType(types.Type):
    """A vector of `lanes` float32 values, which LLVM maps to the processor's registers."""

    def __init__(self, lanes: int) -> None:
        self.llvm_type = ir.VectorType(ir.FloatType(), lanes)
        super().__init__(f"Vector({lanes})")


register_model(SimdVectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm_type))


def _get_vector_type(lanes: Any) -> SimdVectorType:
    """Return the vector type for `lanes`: a literal width, or a tuple of that length."""
    return SimdVectorType(lanes.count if isinstance(lanes, types.UniTuple) else lanes.literal_value)


def _emit_vector_pointer(
    context: Any, builder: Any, signature: Any, args: Any, vector: SimdVectorType
) -> Any:
    start = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(start, [args[1]]), vector.llvm_type.as_pointer())


@intrinsic(prefer_literal=True)
def load_vector(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Load `array.ravel()[index : index + lanes]` from a contiguous array, without a bounds check."""
    vector = _get_vector_type(lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_vector_pointer(context, builder, signature, args, vector), align=4)

    return vector(array, types.intp, lanes), emit


@intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` at the flat `index` of a contiguous `array`, without a bounds check."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _emit_vector_pointer(context, builder, signature, args, vector), align=4)

    return types.void(array, types.intp, vector), emit


@intrinsic(prefer_literal=True)
def broadcast_scalar(_: Any, value: Any, lanes: Any) -> Any:
    """Return a vector with `value` in each of its `lanes`."""
    vector = _get_vector_type(lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(vector.llvm_type(None), args[0], cgutils.int32_t(0))
        return builder.shuffle_vector(
            first, first, ir.VectorType(cgutils.int32_t, vector.llvm_type.count)(None)
        )

    return vector(types.float32, lanes), emit


def _register_binary_operator(symbol: Any, instruction: str) -> None:
    @type_callable(symbol)
    def infer_result_type(_: Any) -> Any:
        return lambda left, right: left if isinstance(left, SimdVectorType) and left == right else None

    @lower_builtin(symbol, SimdVectorType, SimdVectorType)
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args, flags=["contract"])  # a + b * c may be one instruction


for _symbol, _instruction in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul")):
    _register_binary_operator(_symbol, _instruction)
