"""Llama checkpoints, rewritten as DeepSeek-V3 ones."""
