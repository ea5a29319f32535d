"""The request fields that the generating routes share: the prompt, the sampling options and the stop conditions."""

import math
import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, create_model, model_validator

from latentserve.service.api.core.bodies import Id, Int32, List, Text, check_num_members, check_unicode
from latentserve.service.api.core.foreign_fields import FOREIGN_GENERATION_FIELDS
from latentserve.service.api.core.masks import AttentionFields
from latentserve.service.api.core.messages import Messages
from latentserve.service.api.core.structured_outputs import Structure, StructuredOutputs
from latentserve.service.engine.errors import RequestError
from latentserve.service.engine.request import GREEDY_BELOW, SAMPLING_OPTIONS, Sampling

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024
MAX_TOP_LOGPROBS = 20
MAX_PROMPT_TOP_LOGPROBS = 128  # trainers that distil ask a teacher for about 100
MAX_LOGPROB_TOKEN_IDS = 256
MAX_BIASES = 8192
MAX_SALT = 1024
# JavaScript reads integers below 2**53 exactly. The margin is for routes that add a prompt's index to the seed.
MAX_RANDOM_SEED = 2**53 - 2**16

EXAMPLE_MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]


def _as_list(raw: Any) -> Any:
    return [raw] if isinstance(raw, str) else raw


Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH), AfterValidator(check_unicode)]
Stops = Annotated[
    List[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_as_list, json_schema_input_type=str | list[str])
]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
LogitBias = Annotated[
    dict[int, Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=MAX_BIASES),
    BeforeValidator(lambda raw: check_num_members(raw, MAX_BIASES)),
]
CacheSalt = Annotated[
    Text, Field(max_length=MAX_SALT, description="Only requests with the same salt share cached pages")
]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63, description="Lower goes first, among one owner's requests")]


class PromptFields(AttentionFields):
    """A request with exactly one of `prompt` and `messages`."""

    prompt: Text | List[Int32] | None = Field(None, description="Text or token ids, used as given")
    messages: Messages | None = Field(None, description="These go through the chat template")

    @model_validator(mode="after")
    def _check_one_prompt(self) -> "PromptFields":
        check_one_prompt(self.prompt, self.messages)
        return self


def check_one_prompt(prompt: object, messages: object) -> None:
    if (prompt is None) == (messages is None):
        raise RequestError("prompt", "Send exactly one of prompt and messages.")


def sampling_field(name: str, default: float | None = None) -> Any:
    """Return the pydantic field for a sampling option, with the engine's range. `default` overrides the engine's."""
    option = SAMPLING_OPTIONS[name]
    high = option.high if math.isfinite(option.high) else None
    return Field(option.default if default is None else default, ge=option.low, le=high)


def _sampling_fields() -> dict[str, Any]:
    return {
        name: (int if option.is_integer else float, sampling_field(name)) for name, option in SAMPLING_OPTIONS.items()
    }


if TYPE_CHECKING:  # mypy cannot subclass a model that is made at run time
    SamplingFields = AttentionFields
else:
    SamplingFields = create_model("SamplingFields", __base__=AttentionFields, **_sampling_fields())


class GenerationFields(SamplingFields):
    """How a request's tokens are sampled, when they stop, and what is returned with them."""

    foreign = FOREIGN_GENERATION_FIELDS

    model: Id | None = Field(None, description="If given, the served model's name, or an adapter's")
    top_k: int = Field(0, ge=-1, description="0 and -1 keep every token")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: LogitBias = {}
    stop: Stops = []
    stop_token_ids: List[Int32] = Field([], max_length=MAX_STOP_TOKENS)
    ignore_eos: bool = False
    top_logprobs: TopLogprobs = 0
    stream: bool = False
    structured_outputs: StructuredOutputs | None = None
    cache_salt: CacheSalt = ""
    priority: Priority = 0

    def structure(self) -> Structure | None:
        """Return the structure that the answer must have, if the request gives one."""
        return self.structure_or(None)

    def structure_or(self, protocol_format: Structure | None) -> Structure | None:
        """Return the structure of `structured_outputs`, or else that of a field such as `response_format`."""
        if not self.structured_outputs:
            return protocol_format
        structure = self.structured_outputs.structure()
        if protocol_format:
            raise RequestError(structure.field, f"Send {structure.field} or {protocol_format.field}, not both.")
        return structure

    def logprob_fields(self) -> dict[str, Any]:
        """Return the fields of the engine's `Request` that say which logprobs come back."""
        return {"top_logprobs": self.top_logprobs}

    def sampling(self, server_defaults: Mapping[str, Any]) -> Sampling:
        """Return the sampling options. For a field that was left out, the server's default wins over the route's."""
        options = {name: getattr(self, name) for name in SAMPLING_OPTIONS}
        options |= {"top_k": max(self.top_k, 0), "seed": self.seed, "logit_bias": self.logit_bias}
        options |= {name: server_defaults[name] for name in server_defaults.keys() - self.model_fields_set}
        if self.seed is None:
            # Greedy decoding uses no random numbers. A fixed seed keeps the response's `seed` the same each time.
            is_greedy = options["temperature"] < GREEDY_BELOW
            options["seed"] = 0 if is_greedy else secrets.randbelow(MAX_RANDOM_SEED)
        return Sampling(**options)


def _check_prompt_logprobs(raw: Any) -> Any:
    """Give one error for the field, where pydantic would give one for each of its types, or take "1" for true."""
    if not isinstance(raw, bool) and raw not in range(MAX_PROMPT_TOP_LOGPROBS + 1):
        raise ValueError(f"It must be a boolean, or a whole number from 0 to {MAX_PROMPT_TOP_LOGPROBS}")
    return int(raw) if isinstance(raw, float) else raw


class LogprobFields(GenerationFields):
    """The fields of the routes that return logprobs: /generate, completions and chats."""

    prompt_logprobs: Annotated[bool | int, BeforeValidator(_check_prompt_logprobs)] = Field(
        False, description="true gives a flat list. A number gives vLLM's form, with so many of the likeliest tokens"
    )
    logprob_token_ids: List[Int32] = Field(
        [], max_length=MAX_LOGPROB_TOKEN_IDS, description="Top logprobs are of these tokens, and not of the likeliest"
    )

    def logprob_fields(self) -> dict[str, Any]:
        fields = super().logprob_fields() | {"logprob_token_ids": list(dict.fromkeys(self.logprob_token_ids))}
        if isinstance(self.prompt_logprobs, bool):
            return fields | {"prompt_logprobs": 0 if self.prompt_logprobs else None}
        return fields | {"prompt_logprobs": self.prompt_logprobs, "return_prompt_ranks": True}
