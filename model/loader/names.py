"""How models are named, and the default model's names."""

DEFAULT_MODEL = "smollm2-mla"
DEFAULT_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the Llama that the default model is converted from

HOW_TO_NAME = (
    f"Name a model by its Hugging Face id, as in {DEFAULT_SOURCE}; by OWNER/REPO:TYPE for a GGUF file there, with a "
    f"type such as Q4_K_M; or by the path of a folder or a GGUF file. The default model is {DEFAULT_MODEL}."
)
