"""The GGUF format, read back into the config, the tokenizer and the tensors that a file was converted from.

What differs between llama.cpp's architectures is in `families/`, and choosing a file is in `loader/gguf.py`.
"""
