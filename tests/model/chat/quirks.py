"""Short chat templates of our own, each with a quirk that a published one has. A turn reads `<user>text</>`."""

CALLS = (
    '{% for c in m.tool_calls or [] %}<tool_call>{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}'
)
TOOLS = "{% if tools %}<tools>{{ tools | tojson }}</>{% endif %}"
ANSWER = "{% if add_generation_prompt %}<assistant>{% endif %}"


def template(start=TOOLS, check="", body="{{ m.content }}" + CALLS, over="messages", end=ANSWER):
    return f"{start}{{% for m in {over} %}}{check}<{{{{ m.role }}}}>{body}</>{{% endfor %}}{end}"


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('Refused.') }}}}{{% endif %}}"


SPOKEN = "(messages | rejectattr('role', 'in', ['system', 'tool']) | rejectattr('tool_calls') | list)"
OUT_OF_TURN = refuse("(m.role == 'user') != (loop.index0 is even)")
NOT_SYSTEM = "messages if m.role != 'system'"
ITEMS = (
    "{% for c in m.tool_calls or [] %}<tool_call><function={{ c.function.name }}>"
    "{% set given = c.function.arguments | from_json if c.function.arguments is string else c.function.arguments %}"
    "{% for k, v in given.items() %}<parameter={{ k }}>\n{{ v }}\n</parameter>{% endfor %}</function></tool_call>"
    "{% endfor %}"
)
PYTHON_CALLS = (
    "{% if m.tool_calls %}<|tool_call_start|>[{% for c in m.tool_calls %}{{ c.function.name }}("
    "{% for k, v in c.function.arguments.items() %}{{ k }}={{ \"'%s'\" % v if v is string else v }}"
    "{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]<|tool_call_end|>{% endif %}"
)
TYPED_TOOLS = (
    "{% for t in tools or [] %}<tools>{{ t.function.name + ': ' + t.function.description }}"
    "{% for name, p in (t.function.parameters.properties or {}).items() %} {{ name }}={{ p.get('type', '') + '' }}"
    "{{ '/' + p.default if p.enum and p.default is defined }}{% endfor %}</>{% endfor %}"
)
# The results stand within the assistant's turn, which goes on after them unless it has text.
RESULTS_INSIDE = (
    TOOLS + "{% set ns = namespace(last='') %}{% for m in messages %}{% if m.role != 'tool' %}"
    "{% if not (m.role == ns.last == 'assistant') %}<{{ m.role }}>{% endif %}{% set ns.last = m.role %}"
    + CALLS
    + "{% if m.tool_calls %}{% for r in messages[loop.index:] %}{% if r.role != 'tool' %}{% break %}{% endif %}"
    "<result>{{ r.content }}</result>{% endfor %}{% endif %}{{ m.content }}"
    "{{ '</>' if m.content or not m.tool_calls }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<assistant>{% endif %}"
)

QUIRKS = {
    "none": template(),
    "one system turn": template(check=refuse("m.role == 'system' and not loop.first")),
    "system turns move up": template(
        start="{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join(' ') }}" + TOOLS,
        over=NOT_SYSTEM,
    ),
    "later system turns are dropped": template(
        over="[messages[0]] + messages[1:] | rejectattr('role', 'eq', 'system') | list"
    ),
    "system text moves to the last question": template(
        body="{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}" + CALLS,
        over=NOT_SYSTEM,
    ),
    "system only after the user": template(
        check=refuse("m.role == 'system' and not loop.first and loop.previtem.role in ['assistant', 'tool']")
    ),
    "roles alternate": template(
        start=f"{TOOLS}{{% for m in {SPOKEN} %}}{OUT_OF_TURN}{{% endfor %}}",
        check=refuse("m.role == 'system' and not loop.first"),
    ),
    "needs a question": template(start=TOOLS + refuse("'user' not in messages | map(attribute='role')")),
    "tools only beside a question": template(
        start="{% if 'user' in messages | map(attribute='role') %}" + TOOLS + "{% endif %}"
    ),
    "no empty turn": template(check=refuse("not m.content and not m.tool_calls")),
    "results only after calls": template(
        check=refuse(
            "m.role == 'tool' and (loop.first or not (loop.previtem.tool_calls or loop.previtem.role == 'tool'))"
        )
    ),
    "every call needs its result": template(
        check=refuse("m.tool_calls and (loop.last or loop.nextitem.role != 'tool')")
    ),
    "arguments must be an object": template(body="{{ m.content }}" + ITEMS),
    "no text beside calls": template(body="{{ m.content if not m.tool_calls }}" + CALLS),
    "results inside the turn": RESULTS_INSIDE,
    "only the first call opens": template(
        start="{% set ns = namespace(opened=false) %}",
        body="{{ m.content }}{% for c in m.tool_calls or [] %}{{ '[TOOL_CALLS]' if not ns.opened }}"
        "{% set ns.opened = true %}{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
    ),
    "content is parts": template(body="{% for part in m.content %}{{ part['text'] }}{% endfor %}" + CALLS),
    "reasoning is a part": template(
        body="{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}"
        + CALLS
    ),
    "reasoning is refused": template(check=refuse("m.reasoning_content")),
    "python calls": template(
        body="{{ '<think>' + m.thinking + '</think>' if m.thinking is defined }}{{ m.content }}" + PYTHON_CALLS
    ),
    "typed tools": template(start=TYPED_TOOLS),
    "three efforts": template(
        start="{% if enable_thinking is not false %}{% set effort = reasoning_effort | default('xhigh') %}"
        + refuse("effort not in ['low', 'medium', 'xhigh']")
        + "{{ effort }}{% endif %}"
        + TOOLS
    ),
    "effort is the switch": template(
        start="{% set effort = reasoning_effort | default('none') %}"
        + refuse("effort not in ['none', 'high']")
        + "{{ effort }}"
        + TOOLS
    ),
    "any effort": template(start="{{ reasoning_effort | default('medium') }}" + TOOLS),
    "answer in tags": template(start="Think in <think></think>, and answer in <response></response>." + TOOLS),
}
