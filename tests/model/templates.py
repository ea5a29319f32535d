"""Short chat templates of our own, each of which writes tool calls as one family's does."""

import json

from tests.model.checkpoints import CHATML, write_tokenizer


def deepseek(text):
    for name in ("calls begin", "call begin", "sep", "call end", "calls end"):
        text = text.replace(f"<{name}>", f"<\uff5ctool\u2581{name.replace(' ', chr(0x2581))}\uff5c>")
    return text


def turns(calls, when="m.tool_calls", tools=True, opening=""):
    listed = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}" if tools else ""
    return (
        f"{listed}{{% for m in messages %}}<|im_start|>{{{{ m.role + '\\n' }}}}{{% if {when} %}}{calls}"
        f"{{% else %}}{{{{ m.content }}}}{{% endif %}}<|im_end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )


EACH = "{% for c in m.tool_calls %}{% set f = c.function %}"
END = "{% endfor %}"
NINE = "{% if c.id | length != 9 %}{{ raise_exception('An id has nine characters.') }}{% endif %}"
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
DSML = "\uff5cDSML\uff5c"
GEMMAS_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k in v %}{{ k }}:{{ value(v[k]) }}{{ "" if loop.last else "," }}{% endfor %}}'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
HARMONY = (
    "{% for t in tools or [] %}<|start|>developer<|message|>{{ t.function.description + t | tojson }}<|end|>"
    "{% endfor %}{% for m in messages %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{% if m.content and m.thinking %}{{ raise_exception('Not both.') }}{% elif m.content or m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
TEMPLATES = {
    "hermes": turns(
        THOUGHT + "{{ m.content + '' }}" + EACH + '{{ "\\n" }}<tool_call>\n{"name": "{{ f.name }}", "arguments": '
        "{{ f.arguments | tojson }}}\n</tool_call>" + END
    ),
    "llama3_json": turns(
        "{% if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time.') }}{% endif %}"
        + EACH
        + '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
        + END,
        when="'tool_calls' in m",
    ),
    "mistral": turns(
        "[TOOL_CALLS]["
        + EACH
        + NINE
        + '{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ "]" if loop.last else ", " }}'
        + END
    ),
    "mistral_args": turns(
        EACH + NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}" + END
    ),
    "deepseek_v3": turns(
        deepseek(
            "<calls begin>"
            + EACH
            + "{{ '' if loop.first else '\\n' }}<call begin>{{ c.type }}<sep>{{ f.name }}\n```json\n"
            "{{ '' + f.arguments }}\n```<call end>" + END + "<calls end>"
        ),
        when="m.content is none",
        tools=False,
    ),
    "deepseek_v31": turns(
        deepseek(
            "<calls begin>"
            + EACH
            + "<call begin>{{ f.name }}<sep>{{ '' + f.arguments }}<call end>"
            + END
            + "<calls end>"
        ),
        tools=False,
        opening="<think>{{ '' if thinking else '</think>' }}",
    ),
    "glm45": turns(
        THOUGHT + "{{ m.content }}" + EACH + "<tool_call>{{ f.name }}\n{% for k, v in f.arguments.items() %}"
        "<arg_key>{{ k }}</arg_key>\n<arg_value>{{ v if v is string else v | tojson }}</arg_value>\n"
        "{% endfor %}</tool_call>" + END
    ),
    "qwen3_coder": turns(
        "{{ m.content }}" + EACH + "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
        "<parameter={{ k }}>\n{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}\n"
        "</parameter>\n{% endfor %}</function>\n</tool_call>{{ '' if loop.last else '\\n' }}" + END
    ),
    "deepseek_v32": turns(
        "{{ m.content }}<DSMLfunction_calls>\n" + EACH + '<DSMLinvoke name="{{ f.name }}">\n'
        '{% for k, v in f.arguments.items() %}<DSMLparameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
        "{{ v if v is string else v | tojson }}</DSMLparameter>\n{% endfor %}</DSMLinvoke>\n"
        + END
        + "</DSMLfunction_calls>"
    ).replace("DSML", DSML),
    "kimi_k2": turns(
        "{{ m.content }}<|tool_calls_section_begin|>" + EACH + "<|tool_call_begin|>{{ c.id }}"
        "<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>" + END + "<|tool_calls_section_end|>"
    ),
    "gemma4": GEMMAS_VALUE
    + turns(
        "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}"
        + EACH
        + "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"
        + END
    ),
    "lfm2": "{% if tools %}<|tool_list_start|>{{ tools | tojson }}{% endif %}" + CHATML,
    "granite": "{% if tools %}Answer with <|tool_call|> to use {{ tools | tojson }}{% endif %}" + CHATML,
    "plain": CHATML,
}
MARKS = {
    **dict.fromkeys(("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"), True),
    **dict.fromkeys(("<tool_call>", "</tool_call>", "<think>", "</think>", "<arg_key>", "</arg_value>"), False),
    **dict.fromkeys(map(deepseek, ("<calls begin>", "<call begin>", "<sep>", "<call end>", "<calls end>")), False),
    **dict.fromkeys(('<|"|>', DSML, "<|start|>", "<|channel|>", "<|message|>"), True),
}


def write_chat_tokenizer(folder, syntax):
    """With the families' marks as added tokens, special or not as they have them."""
    path = write_tokenizer(folder) / "tokenizer_config.json"
    added = {300 + index: {"content": mark, "special": special} for index, (mark, special) in enumerate(MARKS.items())}
    changes = {"chat_template": TEMPLATES.get(syntax, HARMONY), "added_tokens_decoder": added}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


FIM_MARKS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")


def write_fim_tokenizer(folder, marks=FIM_MARKS):
    """As in Qwen's tokenizer, the marks are added tokens but not special ones."""
    path = write_tokenizer(folder) / "tokenizer_config.json"
    added = {300 + index: {"content": mark, "special": False} for index, mark in enumerate(marks)}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": added}))
    return folder
