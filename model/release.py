"""This release's arithmetic, as the digests of its built-in cases. Any change to an answer's bits changes them."""

from latentserve.model.digest import digest_of

VERSION = "0.3.0"

# By the model's kind, and its quantisation.
DIGESTS = {
    "dense, bfloat16": "350c9d4198b8c105",
    "experts, bfloat16": "c142590a0c14ff6a",
    "grouped, bfloat16": "96e8910ae0e29a80",
    "hybrid, bfloat16": "e62300d81f49b273",
    "dense, int8": "102d5dac78cb6fe7",
    "experts, int8": "7a0af2b2daaaf51c",
    "grouped, int8": "1a9256b2bc8663dc",
    "hybrid, int8": "85d79f0ddfecdc62",
    "dense, int4": "13e580e1b097783d",
    "experts, int4": "50034f132125f87c",
    "grouped, int4": "096362f509e82db0",
    "hybrid, int4": "55d506633b82998b",
}

RELEASE = f"{VERSION}+{digest_of(sorted(DIGESTS.items()))[:8]}"
