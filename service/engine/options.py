"""The engine's settings. The command line makes a flag and an environment variable of each."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from latentserve.model.chat.syntaxes import CALL_SYNTAXES, REASONING_SYNTAXES
from latentserve.model.layers.mla import MlaOptions
from latentserve.model.loader.names import DEFAULT_MODEL

Dtype = Literal["auto", "bfloat16", "float16", "float32"]

# Where a server has several models, these options name one model's files, and so are for the first alone.
OF_ONE_MODEL = {
    *("model", "revision", "tokenizer", "chat_template", "mmproj", "lora"),
    *("draft_model", "embedding_model", "rerank_model"),
}
# And these are the same for all.
OF_THE_PROCESS = {
    *("attention_backend", "max_memory_gb"),
    *("pipeline_parallel_size", "nnodes", "node_rank", "master_addr", "master_port"),
}


def option(default: Any, help: str, **settings: Any) -> Any:
    """Declare a setting, with its flag's help and any `min`, `max` or `envvar`."""
    return field(default=default, metadata={"help": help, **settings})


@dataclass(frozen=True)
class EngineOptions:
    """The flags of `latentserve serve` that concern the engine, which are also the keywords of `Engine.load`."""

    model: str | None = option(
        None, f"A folder, a hub id, a GGUF file, or OWNER/REPO:TYPE for one on the hub. By default, {DEFAULT_MODEL}."
    )
    attention_backend: str = option(
        "auto", "triton, cpu, reference, or your own as module:Class. auto is triton with a GPU."
    )
    threads: int | None = option(None, "By default, the cgroup quota or the affinity.", min=1, max=1024)
    dtype: Dtype = option(
        "auto", "Of the KV cache and of GEMMs' inputs. auto is bfloat16, or float32 for updates on a CPU."
    )
    quantization: Literal["int8", "int4"] | None = option(None, "Quantise the weights while loading.")
    load_format: Literal["auto", "dummy"] = option("auto", "dummy makes random weights from config.json alone.")
    prefill_form: Literal["absorbed", "expanded"] = option("absorbed", "Only absorbed is batch-invariant.")
    cache_write: Literal["fused", "spliced"] = option("fused", "Write the cache in one kernel, or in three.")
    max_model_len: int | None = option(None, "Tokens in a prompt and its answer. By default, the model's.", min=1)
    max_num_seqs: int = option(64, "Sequences in one step.", min=1)
    max_num_batched_tokens: int = option(512, "Tokens in one step, which chunked prefill keeps to.", min=1)
    kv_cache_tokens: int | None = option(None, "The size of the KV cache. By default, from free memory.", min=1)
    enable_prefix_caching: bool = option(True, "Reuse the pages of earlier requests.")
    prefix_cache_dir: str | None = option(None, "A folder in which cached pages outlive eviction and restarts.")
    prefix_cache_gb: float = option(10.0, "The most that the folder holds.", min=0, max=1e9)
    snapshot_gb: float | None = option(
        None, "For copies of a hybrid model's states. By default, an eighth of free memory, up to 2.", min=0
    )
    revision: str | None = option(None, "A branch, tag or commit on the hub. By default, main.")
    tokenizer: str | None = option(None, "A folder or a hub id. By default, the model's own.")
    chat_template: str | None = option(None, "A Jinja file. By default, the tokenizer's own.")
    mmproj: str | None = option(None, "A GGUF file's vision tower. By default, the one that is found beside the file.")
    language_model_only: bool = option(False, "Leave out the vision tower, to save its memory. Images are refused.")
    generation_config: Literal["none", "auto"] = option("none", "auto takes sampling defaults from the checkpoint.")
    kv_cache_dtype: Literal["auto", "int8"] = option(
        "auto", "int8 halves the cache. auto is --dtype, or int16 for bf16 on a CPU."
    )
    speculative_tokens: int | None = option(
        None, "Speculative decoding's most draft tokens for a sequence; 0 for none. By default, as many as pay.", min=0
    )
    speculative_method: Literal["auto", "ngram"] = option(
        "auto", "auto also takes draft tokens from a checkpoint's MTP head. ngram leaves the head unloaded."
    )
    draft_model: str | None = option(None, "A smaller model with the same tokenizer, to propose draft tokens.")
    lora: list[str] | None = option(
        None,
        "NAME=FOLDER: a LoRA adapter, which requests name as their model. A bare FOLDER adapts MODEL itself. "
        "Give the flag once for each; LATENTSERVE_LORA has one on each line.",
        envvar=None,
    )
    embedding_model: str | None = option(None, "A sentence-transformers model to serve beside MODEL.")
    rerank_model: str | None = option(None, "A cross-encoder to serve beside MODEL.")
    enable_weight_updates: bool = option(
        False, "Keep room for new weights, and serve the routes that load them and adapters from any folder."
    )
    tool_call_parser: str = option("auto", f"One of {', '.join(CALL_SYNTAXES)}. auto goes by the template.")
    reasoning_parser: str = option(
        "auto", f"One of {', '.join(REASONING_SYNTAXES)}, or none. auto goes by the template."
    )
    pipeline_parallel_size: int = option(1, "Pipeline stages: processes that each have some layers.", min=1, max=1024)
    nnodes: int = option(1, "Machines, which share the stages evenly. Each runs the same command.", min=1, max=1024)
    node_rank: int = option(0, "This machine's place among them. The first serves HTTP.", min=0)
    master_addr: str | None = option(None, "The first machine's address, on a network that only they can reach.")
    master_port: int = option(29500, "Where they meet.", min=1, max=65535)
    max_memory_gb: float | None = option(
        None, "The memory that the process plans to stay within, on its device. By default, what is free.", min=0
    )

    def __post_init__(self) -> None:
        lora = [self.lora] if isinstance(self.lora, str | os.PathLike) else self.lora
        vars(self).update(  # as the class is frozen. The library's callers may give paths.
            model=None if self.model is None else str(self.model),
            mmproj=None if self.mmproj is None else str(self.mmproj),
            lora=[str(entry) for entry in lora] if lora else None,
        )
        if len(self.adapters) < len(self.lora or ()):
            raise ValueError("Two of --lora have the same name, or none. Write each as NAME=FOLDER.")
        _check_choice("tool_call_parser", self.tool_call_parser, ["auto", *CALL_SYNTAXES])
        _check_choice("reasoning_parser", self.reasoning_parser, ["auto", *REASONING_SYNTAXES, "none"])
        if self.prefix_cache_dir and not self.enable_prefix_caching:
            raise ValueError("--prefix-cache-dir needs prefix caching, which is turned off.")
        if self.mmproj and self.language_model_only:
            raise ValueError(
                "--mmproj names a vision tower, and --language-model-only leaves it out. Give one of them."
            )
        for setting in fields(self):
            value = getattr(self, setting.name)
            if get_origin(setting.type) is Literal:
                _check_choice(setting.name, value, get_args(setting.type))
            minimum = setting.metadata.get("min")
            if minimum is not None and value is not None and not value >= minimum:
                raise ValueError(f"{setting.name} is {value}, but must be at least {minimum}.")
        self._check_stages()

    def _check_stages(self) -> None:
        if self.stages % self.nnodes:
            raise ValueError(f"--pipeline-parallel-size is {self.stages}, which {self.nnodes} machines cannot share.")
        if self.node_rank >= self.nnodes:
            raise ValueError(f"--node-rank is {self.node_rank}, but must be below --nnodes, which is {self.nnodes}.")
        if self.nnodes > 1 and not self.master_addr:
            raise ValueError("--nnodes needs --master-addr, the address of the machine whose --node-rank is 0.")
        if self.stages > 1 and self.prefix_cache_dir:
            raise ValueError("--prefix-cache-dir does not work across stages. Leave it out.")

    @property
    def model_name(self) -> str:
        return DEFAULT_MODEL if self.model is None else self.model

    @property
    def adapters(self) -> dict[str, str]:
        """The folder of each LoRA adapter, by its name. The served model's own has the name ""."""
        folders = {}
        for entry in self.lora or ():
            is_named = "=" in entry and not os.path.isdir(os.path.expanduser(entry))  # a folder's name may hold a =
            name, folder = entry.split("=", 1) if is_named else ("", entry)
            folders[name] = folder
        return folders

    @property
    def stages(self) -> int:
        """The number of pipeline stages, which is one for each machine unless it is given."""
        return self.nnodes if self.pipeline_parallel_size == 1 else self.pipeline_parallel_size

    @property
    def local_stages(self) -> int:
        """The number of pipeline stages on each machine."""
        return self.stages // self.nnodes

    @property
    def mla_options(self) -> MlaOptions:
        return MlaOptions(expanded=self.prefill_form == "expanded", spliced=self.cache_write == "spliced")


def _check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}. Choose from {', '.join(choices)}.")
