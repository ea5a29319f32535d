"""Print the built-in cases' digests, and exit 1 if one is not the release's.

python -m tests.digests [none | int8 | int4]...
"""

import platform
import sys

from latentserve.kernels.cpu.runtime.target import PROCESSOR
from latentserve.service.diagnostics.same_bits import agreements

if __name__ == "__main__":
    print(platform.machine(), PROCESSOR, flush=True)
    wrong = 0
    for name in sys.argv[1:] or ("none", "int8", "int4"):
        for one in agreements(None if name == "none" else name, threads=1):
            print(f'    "{one.case}": "{one.digest}",' + ("" if one.passed else f"  # not {one.release}"), flush=True)
            wrong += not one.passed
    sys.exit(bool(wrong))
