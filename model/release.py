"""The release's identity: its version, and digests of the built-in cases that change if an answer's bits do."""

from latentserve.model.digest import digest_of

VERSION = "0.4.0"

# The keys are the test models of `service/diagnostics/same_bits.py`, each with a quantisation.
DIGESTS = {
    "dense, bfloat16": "350c9d4198b8c105",
    "experts, bfloat16": "c142590a0c14ff6a",
    "grouped, bfloat16": "96e8910ae0e29a80",
    "hybrid, bfloat16": "e62300d81f49b273",
    "dense, int8": "ccc54f55b3f20773",
    "experts, int8": "bb09da67f6333115",
    "grouped, int8": "1a38b9b38e3fe0a8",
    "hybrid, int8": "6c072e311d57ff33",
    "dense, int4": "4e8d7ca0369d5b29",
    "experts, int4": "0d4142b3e0451d78",
    "grouped, int4": "d90764ec775aba05",
    "hybrid, int4": "59298aa81174abcc",
}

RELEASE = f"{VERSION}+{digest_of(sorted(DIGESTS.items()))[:8]}"
