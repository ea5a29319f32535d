"""What a check or a benchmark is asked to run: kernels, a model's shape, and a batch's lengths."""

from collections.abc import Sequence

from latentserve.kernels.cases.case import Lengths
from latentserve.kernels.operands import Shape
from latentserve.kernels.ops import KERNELS
from latentserve.service.engine.errors import RequestError

SHAPES = {
    "default": Shape(9, 216, 8, 168, 64),  # the default model's
    "deepseek-v3": Shape(128, 512, 128, 64, 128),
    "deepseek-v2-lite": Shape(16, 512, 128, 64, 128),
    "minicpm3": Shape(40, 256, 64, 32, 64),
    "llama-3-8b": Shape(32, 128, 0, 128, 128, groups=8),
    "smollm2-1.7b": Shape(32, 64, 0, 64, 64, groups=32),
    "odd": Shape(3, 20, 5, 6, 9),
}
SMALLEST_SHAPE = Shape(1, 1, 0, 2, 1, 1)
LARGEST_SHAPE = Shape(128, 1024, 256, 1024, 256, 128)


def read_shape(given: str | Sequence[int]) -> Shape:
    """Read an attention shape: a name from `SHAPES`, or the sizes H, R, D, E and V, and optionally G."""
    if isinstance(given, str):
        if given.lower() not in SHAPES:
            raise RequestError("shape", f"shape is {given!a}. Choose {', '.join(SHAPES)}, or give H, R, D, E and V.")
        return SHAPES[given.lower()]
    if len(given) not in (5, 6):
        raise RequestError("shape", f"shape has {len(given)} entries, and needs five: H, R, D, E and V. G may follow.")
    shape = Shape(*given)
    for letter, size, least, most in zip("HRDEVG", shape, SMALLEST_SHAPE, LARGEST_SHAPE, strict=True):
        if not least <= size <= most:
            raise RequestError("shape", f"shape has {letter} = {size}, outside {least} to {most}.")
    if shape.rope_width % 2:
        raise RequestError("shape", f"shape has E = {shape.rope_width}, but RoPE rotates pairs, so E must be even.")
    if shape.heads % shape.groups:
        raise RequestError("shape", f"shape has G = {shape.groups}, which does not divide its {shape.heads} heads.")
    return shape


def read_kernels(given: Sequence[str] | None) -> tuple[str, ...]:
    """Return the named kernels in their declared order. None, or an empty list, means all of them."""
    for name in given or ():
        if name not in KERNELS:
            raise RequestError("kernels", f"There is no kernel {name!a}. Choose from {', '.join(KERNELS)}.")
    return tuple(name for name in KERNELS if not given or name in given)


def read_lengths(q_lens: Sequence[int] | None, kv_lens: Sequence[int] | None, default: Lengths = ()) -> Lengths:
    """Return each sequence's (queries, keys). Queries alone are whole prompts, and keys alone are decode steps."""
    if not q_lens and not kv_lens:
        return default
    kv_lens = kv_lens or q_lens or ()
    q_lens = q_lens or [1] * len(kv_lens)
    if len(q_lens) != len(kv_lens):
        raise RequestError("kv_lens", f"kv_lens has {len(kv_lens)} entries, and q_lens has {len(q_lens)}.")
    for index, (queries, keys) in enumerate(zip(q_lens, kv_lens, strict=True)):
        if not 1 <= queries <= keys:
            message = f"q_lens[{index}] is {queries}, but must be from 1 to kv_lens[{index}], which is {keys}."
            raise RequestError(f"q_lens[{index}]", message)
    return list(zip(q_lens, kv_lens, strict=True))
