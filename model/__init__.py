"""Models: from a checkpoint to a decoder or an encoder that runs on any backend, and from a chat to its tokens.

Start with `spec.py`, `load.py` and `decoder.py`, and then `layers/mla.py`.
"""
