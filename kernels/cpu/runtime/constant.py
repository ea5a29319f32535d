"""An argument that is known when a kernel is compiled, so that a branch on one of its attributes costs nothing."""

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model

from latentserve.kernels.cpu.simd.pointer import I8, I64, Numba

NOTHING = I8(0)  # all that is left of one at run time


class Constant:
    """Subclass it as a frozen dataclass. A kernel may read whole numbers and constants from it, and call its static
    methods, so that only those that it has are compiled."""


class ConstantType(types.Type):
    def __init__(self, value: Numba) -> None:
        self.value = value
        super().__init__(repr(value))


@register_model(ConstantType)
class ConstantModel(models.PrimitiveModel):
    def __init__(self, manager: Numba, kind: ConstantType) -> None:
        super().__init__(manager, kind, I8)


@infer_getattr
class ConstantAttributes(AttributeTemplate):
    key = ConstantType

    def generic_resolve(self, constant: ConstantType, name: str) -> Numba:
        value = getattr(constant.value, name)
        if callable(value):
            return types.Dispatcher(value)
        return ConstantType(value) if isinstance(value, Constant) else types.int64


@lower_getattr_generic(ConstantType)
def _read_attribute(context: Numba, builder: ir.IRBuilder, constant: ConstantType, _: ir.Value, name: str) -> ir.Value:
    value = getattr(constant.value, name)
    if callable(value):
        return context.get_dummy_value()
    return NOTHING if isinstance(value, Constant) else I64(int(value))
