"""Speculative decoding: draft tokens run beside a sequence's own, and are kept if the model then samples them."""
