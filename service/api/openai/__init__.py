"""OpenAI's routes, and those that vLLM adds to them."""
