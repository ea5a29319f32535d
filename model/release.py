"""The release's identity: its version, and digests of the built-in cases that change if an answer's bits do."""

from latentserve.model.digest import digest_of

VERSION = "0.4.0"

# The keys are the test models of `service/diagnostics/same_bits.py`, each with a quantisation.
DIGESTS = {
    "dense, bfloat16": "8fcc5f0eb9625ec5",
    "experts, bfloat16": "1fa86b27bd63b957",
    "grouped, bfloat16": "20e0c3a5f5579a47",
    "hybrid, bfloat16": "9452075c7f253788",
    "dense, int8": "2104425a66a80f33",
    "experts, int8": "21dd320484f17263",
    "grouped, int8": "52cc22f504e15011",
    "hybrid, int8": "431977e29f6e78d7",
    "dense, int4": "4f02923e9322f881",
    "experts, int4": "7b79c947b47ce15f",
    "grouped, int4": "68b867708975e416",
    "hybrid, int4": "9000a42767ca0eaf",
}

RELEASE = f"{VERSION}+{digest_of(sorted(DIGESTS.items()))[:8]}"
