import copy

import pytest

from paceline.config.files import ModelFiles
from paceline.exceptions import ValidationError

CALL = {"type": "function", "function": {"name": "f", "arguments": {"z": "<é>", "a": [1, None]}}}
CHAT = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "{{ 1 + 1 }} <b>&\r\n🦜"},
    {"role": "assistant", "content": "<think>hm</think> Yes", "tool_calls": [CALL]},
    {"role": "assistant", "content": "It is "},
]
TEMPLATES = {
    "the model's": None,
    "whitespace": """
{% for m in messages %}
    {% if m.role == 'user' %}
  U: {{ m.content }}
    {%- else %}
  {{ m['role'] | upper }}: {{ m.content | trim }}{{ eos_token }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}{% endif %}
""",
    "tools": """{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}{{ documents }}
{%- for m in messages %}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}
{%- endfor %}{{ m.content }}|{% endfor %}""",
    "loops": """{% set ns = namespace(n=0) %}{% for m in messages[::-1] %}
{% if m.role == 'user' %}{% continue %}{% elif m.role == 'system' %}{% break %}{% endif %}
{% set ns.n = ns.n + 2 ** loop.index0 * 3 %}{% endfor %}{{ '-' * ns.n }}
{% macro say(m) %}{{ m.content.split('</think>')[-1].lstrip() }}{% endmacro %}
{% for m in messages %}{{ say(m) }};{% endfor %}""",
    "helpers": """{{ strftime_now('%Y') | length }}{{ missing }}{{ missing is defined }}
{{ enable_thinking }}{{ pad_token }}{{ unk_token }}{% set x = 1 %}
{% for m in messages %}{% generation %}
 {% set x = 2 %}{{ loop.index }}{{ m.content }}{% endgeneration %}{{ x }}{% endfor %}""",
}


@pytest.fixture(scope="module")
def oracle(smollm):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(ModelFiles(smollm).require("config.json").parent)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_generation_prompt": True, "enable_thinking": False, "eos_token": "END"},
        {"continue_final_message": True, "tools": [CALL], "documents": [{"title": "t"}]},
    ],
)
def test_renders_as_transformers_does(smollm_tokenizer, oracle, name, options):
    chat = copy.deepcopy(CHAT)
    options = {**options, "chat_template": TEMPLATES[name], "return_dict": False}
    for conversation in chat, [chat, chat[:2]]:
        for tokenize in False, True:
            ours = smollm_tokenizer.apply_chat_template(conversation, tokenize=tokenize, **options)
            assert ours == oracle.apply_chat_template(conversation, tokenize=tokenize, **options)
    assert chat == CHAT


def test_the_tokenizers_methods_agree_with_transformers(smollm_tokenizer, oracle):
    text = "<|im_start|>Hello  wörld 123 🦜<|im_end|>\n"
    ids = oracle.encode(text)
    for use in (
        lambda t: (t.encode(text), t.encode(text * 100), t.tokenize(text)),
        lambda t: (t(text).input_ids, t([text, "a"], add_special_tokens=False)["attention_mask"]),
        lambda t: (t.decode(ids), t.decode(ids, skip_special_tokens=True), t.decode(ids[1])),
        lambda t: t.batch_decode([ids, ids[:2]], skip_special_tokens=True),
        lambda t: (t.convert_ids_to_tokens(ids), t.convert_ids_to_tokens(ids[0])),
        lambda t: (t.convert_tokens_to_ids(["Hello", "no such"]), t.convert_tokens_to_ids("a")),
        lambda t: t.convert_tokens_to_string(t.tokenize(text)),
        lambda t: (t.eos_token, t.eos_token_id, t.bos_token_id, t.pad_token_id, t.unk_token_id),
        lambda t: (len(t), t.vocab_size, t.get_vocab(), t.chat_template, t.special_tokens_map),
    ):
        assert use(smollm_tokenizer) == use(oracle)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ 'a' * 10**9 }}", "too large"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{% for i in range(10**6) %}{% endfor %}", "Range too big"),
        ("{% set s = 'a' * 10**6 %}{% for i in range(999) %}{{ s }}{% endfor %}", "wrote more"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{" + "(" * 2000 + "}}", "not valid Jinja"),
    ],
    ids=lambda value: value[:24],
)
def test_a_faulty_template_is_a_validation_error(smollm_tokenizer, template, words):
    with pytest.raises(ValidationError, match=words):
        smollm_tokenizer.apply_chat_template(CHAT, chat_template=template)


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) %}{% for i in r %}{% for j in r if 0 %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(40) }}",
    ],
    ids=["loops", "calls"],
)
def test_a_template_that_would_run_for_hours_is_stopped(smollm_tokenizer, template, monkeypatch):
    monkeypatch.setattr("paceline.text.template.MAX_RENDER_SECONDS", 0.05)
    with pytest.raises(ValidationError, match="took more than"):
        smollm_tokenizer.apply_chat_template(CHAT, chat_template=template)
