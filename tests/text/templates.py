"""Chat templates for formats that no model has, so that only probing can find them."""

_TURNS = """\
{%- for m in messages -%}
<|turn|>{{ m.role }}<|body|>
{%- if m.reasoning_content %}THOUGHT{% endif -%}
{%- if m.tool_calls -%}
BEGIN{% for t in m.tool_calls %}{% set c = t.function %}{{ "BETWEEN" if not loop.first }}CALL\
{% endfor %}END
{%- else %}ANSWER{% endif %}<|over|>
{% endfor -%}
{%- if add_generation_prompt %}<|turn|>assistant<|body|>PROMPT{% endif -%}"""
NAME, JSON = "{{ c.name }}", "{{ c.arguments | tojson }}"
BARE = "{{ v if v is string else v | tojson }}"


def chat_template(
    call="", begin="", between="", end="", thought="", answer="{{ m.content }}", prompt=""
):
    source = _TURNS
    parts = {"CALL": call, "BEGIN": begin, "BETWEEN": between, "END": end}
    for place, text in (parts | {"THOUGHT": thought, "ANSWER": answer, "PROMPT": prompt}).items():
        source = source.replace(place, text.replace("\n", "{{ '\\n' }}") if text else "", 1)
    return source.replace("\"{{ '\\n' }}\"", '"\\n"')


def each_parameter(text, between=""):
    return (
        "{% for k, v in c.arguments.items() %}"
        f"{text}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}"
    )


_ELEMENTS = (
    "{% macro put(k, v) %}<<{{ k }}>>{% if v is mapping %}"
    "{% for i, w in v.items() %}{{ put(i, w) }}{% endfor %}"
    "{% elif v is iterable and v is not string %}{% for w in v %}{{ put('li', w) }}{% endfor %}"
    f"{{% else %}}{BARE}{{% endif %}}<</{{{{ k }}}}>>{{% endmacro %}}"
)
_QUOTED = (
    "{% macro put(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, w in v | dictsort %}{{ k }}: {{ put(w) }}{{ ', ' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for w in v %}{{ put(w) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_KIND = "{{ 'text' if v is string else 'json' }}"

INVENTED = {
    "objects": chat_template(f'<|do|>{{"tool": "{NAME}", "input": {JSON}}}<|od|>', between="\n"),
    "name last": chat_template(f'<|do|>{{"input": {JSON}, "tool": "{NAME}"}}<|od|>'),
    "indented array": chat_template(
        "{{ {'id': t.id, 'fn': c.name, 'with': c.arguments} | tojson(indent=2) }}",
        *("[RUN][\n", ",", "\n][/RUN]"),
    ),
    "nested object": chat_template("<|do|>{{ t | tojson }}<|od|>"),
    "no marker": chat_template(f'{{"action": "{NAME}", "action_input": {JSON}}}', between="\n"),
    "words": chat_template(f"Action: {NAME}\nAction Input: {JSON}\n"),
    "counted": chat_template(
        f'<run n="{{{{ loop.index }}}}" tool="{NAME}">\n{JSON}\n</run>', "<runs>", "", "</runs>"
    ),
    "id first": chat_template(f"<|id|>{{{{ t.id }}}}<|fn|>{NAME}<|with|>{JSON}", "<|calls|>"),
    "name in id": chat_template(f"<|do|>{{{{ t.id }}}}<|with|>{JSON}<|od|>"),
    "text arguments": chat_template(f"<|do|>{NAME}\n{{{{ '' + c.arguments }}}}<|od|>"),
    "tags": chat_template(
        f"<use><tool>{NAME}</tool>\n"
        + each_parameter(f'<arg key="{{{{ k }}}}">\n{BARE}\n</arg>\n')
        + "</use>"
    ),
    "labelled tags": chat_template(
        f"<|fn|>{NAME}" + each_parameter(f"<|key|>{{{{ k }}}}<|{_KIND}|>{BARE}<|/|>") + "<|nf|>",
        *("<|calls|>", "", "<|done|>"),
    ),
    "quoted tags": chat_template(
        f"<|fn|>{NAME}" + each_parameter("<|key|>{{ k }}<|is|>{{ v | tojson }}<|/|>") + "<|nf|>"
    ),
    "printed values": chat_template(
        f"<|fn|>{NAME}" + each_parameter("<|key|>{{ k }}<|is|>{{ v }}<|/|>") + "<|nf|>"
    ),
    "elements": _ELEMENTS
    + chat_template(f"<|fn|>{NAME}<|with|>{each_parameter('{{ put(k, v) }}')}<|nf|>"),
    "keywords": chat_template(
        f"{NAME}({each_parameter('{{ k }}={{ v | tojson }}', ', ')})", "<|py|>", "\n", "<|yp|>"
    ),
    "own quotes": _QUOTED + chat_template(f"<|do|>{NAME}{{{{ put(c.arguments) }}}}<|od|>"),
}
