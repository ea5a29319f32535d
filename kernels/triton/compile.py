"""Compile every kernel for a GPU that need not be there, and print what each would use and do, as JSON.

python -m latentserve.kernels.triton.compile --arch 90 --shape 128 512 128 64 128 --dtype bfloat16
"""

import argparse
import json
import os

from latentserve.kernels.backend import DTYPES
from latentserve.kernels.cases.catalogue import COMPILED
from latentserve.kernels.triton.runtime.policy import CARDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", type=int, choices=CARDS, default=90, help="the compute capability")
    parser.add_argument("--shape", type=int, nargs=5, metavar=tuple("HRDEV"), default=[128, 512, 128, 64, 128])
    parser.add_argument("--groups", type=int, default=1, help="G, for grouped attention")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--only", nargs="+", choices=COMPILED, default=COMPILED, metavar="CASE", help="as in: attend")
    arguments = parser.parse_args()
    heads, rank, nope_width, rope_width, value_width = arguments.shape
    if min(heads, rank, rope_width, value_width) < 1 or nope_width < 0 or rope_width % 2:
        parser.error(f"--shape is {arguments.shape}, but H, R, E and V must be positive, E even, and D at least 0.")
    if arguments.groups < 1 or heads % arguments.groups:
        parser.error(f"--groups is {arguments.groups}, but must divide the {heads} heads.")

    # Kernels are declared for the compiler or the interpreter as they are imported, so the choice comes first.
    os.environ["TRITON_INTERPRET"] = "0"
    from latentserve.kernels.triton.runtime.offline import report

    shape = [*arguments.shape, arguments.groups]
    print(json.dumps(report(CARDS[arguments.arch], shape, arguments.dtype, arguments.only), indent=2))


if __name__ == "__main__":
    main()
