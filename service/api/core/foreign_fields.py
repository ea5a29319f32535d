"""Request fields of other servers, and of other routes, that would change the result.

Most routes ignore a field that they do not know, as clients expect. Ignoring one of these would give a wrong answer
with status 200, so a route that does not read it refuses it by name.
"""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from latentserve.service.engine.errors import RequestError


class ForeignField(NamedTuple):
    """How a route treats a field that it does not implement."""

    noop_values: tuple[Any, ...]  # these are accepted, as null is
    advice: str
    refuses_zero: bool = False  # for a field whose 0 asks for something, though Python takes it for False

    def is_noop(self, value: Any) -> bool:
        if self.refuses_zero and value == 0 and value is not False:
            return False
        return value in (None, *self.noop_values)


def _fields(names: str, *noop_values: Any, advice: str = "Leave it out.") -> dict[str, ForeignField]:
    """Return a table entry for each of the space-separated `names`, all with the same no-op values and advice."""
    return dict.fromkeys(names.split(), ForeignField(noop_values, advice))


# Inputs and outputs of a model that few routes have, or none.
FOREIGN_INPUT_FIELDS = {
    **_fields(
        "lora lora_path lora_name lora_id lora_request adapter adapter_id adapters",
        *("", [], {}, False),
        advice="Give the adapter's name as model.",
    ),
    **_fields(
        "image images image_data image_url audio_data video_data multi_modal_data",
        *("", [], {}),
        advice="Give an image as a part of a message's content. Audio and video are not read.",
    ),
    **_fields("input_ids input_embeds inputs_embeds prompt_embeds prompt_token_ids token_type_ids"),
    **_fields("attention_mask position_ids"),
    **_fields(
        "return_hidden_states output_hidden_states return_logits",
        False,
        advice="/generate takes return_hidden_states and return_logits.",
    ),
    **_fields("output_attentions", False),
}

# Fields of vLLM, SGLang, llama.cpp, Ollama and transformers' `generate`, and of OpenAI's and Anthropic's other routes.
FOREIGN_GENERATION_FIELDS = {
    **FOREIGN_INPUT_FIELDS,
    # The prompt
    **_fields("attention_mask", advice="Send it as mask."),
    **_fields("position_ids", advice="Send them as positions."),
    **_fields("prompt messages input system instructions chat_template template suffix", "", []),
    **_fields("truncate_prompt_tokens session_params previous_response_id"),
    **_fields("truncation", "disabled"),
    **_fields("documents tools functions", []),
    **_fields("raw continue_final_message", False),
    **_fields("add_generation_prompt", True),
    # Sampling
    **_fields("options sampling_params parameters", {}, advice="Send each of its settings as a field of the request."),
    **_fields("repeat_penalty", 1, advice="Send it as repetition_penalty."),
    **_fields("do_sample", True, advice="A temperature of 0 is greedy."),
    **_fields("n n_cmpl best_of num_beams num_return_sequences length_penalty typical_p tfs_z", 1),
    **_fields("use_beam_search mirostat dynatemp_range xtc_probability dry_multiplier min_keep n_indent", 0),
    **_fields("top_a no_repeat_ngram_size", 0),
    **_fields("top_n_sigma adaptive_target", -1),
    **_fields("samplers repetition_detection custom_logit_processor"),
    **_fields("bad_words bad_words_ids allowed_token_ids logits_processors", []),
    **_fields("vllm_xargs custom_params watermark", {}, False),
    # The answer's end
    **_fields(
        "max_tokens max_new_tokens max_completion_tokens max_output_tokens n_predict num_predict",
        -1,
        advice="Use this route's own limit, which /docs names.",
    ),
    **_fields("stop stop_sequences", [], advice="Use this route's own field for stop strings, which /docs names."),
    **_fields("stop_regex", []),
    **_fields("min_tokens min_new_tokens include_stop_str_in_output no_stop_trim", 0),
    **_fields("t_max_predict_ms", -1),
    # The answer's form
    **_fields(
        "regex ebnf grammar format json_schema guided_json guided_regex guided_choice guided_grammar",
        "",
        advice="Use structured_outputs.",
    ),
    **_fields("response_format", {"type": "text"}, advice="Use structured_outputs."),
    **_fields("guided_whitespace_pattern structural_tag"),
    **_fields("skip_special_tokens spaces_between_special_tokens", True),
    # Reasoning
    **_fields(
        "think thinking enable_thinking reasoning reasoning_effort",
        {},
        advice="Use this route's own field for reasoning, which /docs names, or chat_template_kwargs.",
    ),
    **_fields(
        "thinking_token_budget reasoning_budget",
        advice="Chats and Responses take thinking_token_budget, and Messages takes thinking.budget_tokens.",
    ),
    **_fields("include_reasoning separate_reasoning", True),
    **_fields("reasoning_format", "auto", "deepseek"),
    # What else is returned
    **_fields("logprobs echo n_probs post_sampling_probs return_logprob return_routed_experts", False),
    "prompt_logprobs": ForeignField((False,), "/generate, completions and chats take it.", refuses_zero=True),
    **_fields("return_tokens_as_token_ids", False),
    **_fields("logprob_token_ids", []),
}

# Fields of vLLM, Text Embeddings Inference, Cohere, Jina and Voyage.
FOREIGN_ENCODING_FIELDS = {
    **FOREIGN_INPUT_FIELDS,
    **_fields("messages chat_template pooling pooling_type max_tokens_per_query"),
    **_fields("instruction task input_type", "", advice="Put the model's prompt before each text."),
    **_fields("output_dimension", advice="Send it as dimensions."),
    **_fields("activation use_activation", True),
    **_fields("raw_scores late_chunking", False),
    **_fields("truncation_side truncation_direction", "right", "Right"),
    **_fields("embed_dtype output_dtype embedding_type embedding_types", "float32", "float", ["float"]),
    **_fields("endianness", "native", "little"),
}


def refuse_foreign(raw: Mapping[str, Any], foreign: Mapping[str, ForeignField], known: Container[str]) -> None:
    """Raise for the first field of `raw` that is in `foreign`, is not `known` to the route, and is not a no-op."""
    for name, value in raw.items():
        if name in foreign and name not in known and not foreign[name].is_noop(value):
            raise RequestError(name, f"{name} is not supported on this route. {foreign[name].advice}")
