"""Model families. Each file has one maker's configs, tensor names and GGUF keys, and `registry.py` gathers them.

A file's `MODEL_TYPES` maps each `model_type` to a function from its config to a `ModelSpec`. That function honours or
refuses every setting that changes the result. `GGUF_ARCHITECTURES` says how llama.cpp stores the same models.
"""
