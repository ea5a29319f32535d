"""GGUF files, read as the config, the tokenizer and the weights that they were made from."""
