"""The processor that Numba compiles for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another."""

from numba.core.registry import cpu_target

TRIPLE, PROCESSOR, _features = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(feature[1:] for feature in _features.split(",") if feature.startswith("+"))

# These decide how GEMMs are blocked, and never the order of a sum, so the bits do not depend on them.
REGISTER_LANES = 16 if "avx512f" in FEATURES else 8 if "avx" in FEATURES else 4  # fp32 values in a register
REGISTERS = 16 if TRIPLE.startswith("x86") and "avx512f" not in FEATURES else 32
# Only AMD has SSE4a. On Intel the bf16 dot is slower than the two multiply-adds that it stands for.
BF16_DOT = {"avx512bf16", "sse4a"} <= FEATURES
VNNI = ("avx512vnni" if REGISTER_LANES == 16 else "avxvnni") in FEATURES
PANEL = max(4 * REGISTER_LANES, 32)  # the output columns that a GEMM computes together
CACHE_LINE = 64  # bytes
STREAMS = 4  # a core reads memory up to a third faster from this many places in turn as from one
_is_narrow_amd = "sse4a" in FEATURES and REGISTER_LANES < 16
FETCH_DISTANCE = 1024 if _is_narrow_amd else 4096  # how many bytes ahead one pass over weights prefetches each stream
FETCH_LEVEL = 1 if _is_narrow_amd else 2  # the level of cache, L1 or L2, that those prefetches fill
