"""The formats that have names, which are vLLM's. A model needs no entry here to be understood."""

from dataclasses import replace

from paceline.text.reply.literals import PYTHON, Dialect
from paceline.text.reply.markup.layout import (
    KEY,
    CallObject,
    Layout,
    Markup,
    Maybe,
    Parameters,
    Slot,
)

NAME, ID, ARGUMENTS = Slot.NAME, Slot.ID, Slot.ARGUMENTS
_OBJECT = CallObject()
_KEYWORDS = Parameters("", "=", separator=",", is_bare=False)
_OTHER_TYPES = ("integer", "number", "boolean", "null", "array", "object")


def _markup(*layouts: Layout) -> Markup:
    return Markup(layouts)


def _stray(layout: Layout) -> Layout:
    return replace(layout, is_stray=True)


def _array(opener: str, closer: str = "", call: CallObject = _OBJECT) -> Layout:
    return Layout(opener, (call,), f"] {closer}", "[", ",")


def _wrapped(opener: str, closer: str) -> Markup:
    """Each call is a JSON object between two tags."""
    return _markup(Layout(opener, (_OBJECT,), closer), _stray(_array(opener, closer)))


def _python(opener: str, begin: str, end: str, between: str = ",") -> Layout:
    call = (NAME, "(", ARGUMENTS, ")")
    return Layout(opener, call, end, begin, between, _KEYWORDS, PYTHON)


def _functions(tag: str, padding: str) -> Markup:
    """<function=f><parameter=a>1</parameter></function>. Models also leave out the outer tag."""
    parameters = Parameters("<parameter=", ">", "</parameter>", padding=(padding, padding))
    call: tuple[str | Slot, ...] = (NAME, ">", ARGUMENTS, "</function>")
    whole = Layout(f"<{tag}>", ("<function=", *call), f"</{tag}>", parameters=parameters)
    bare = Layout("<function=", call, parameters=parameters, stop=whole.end, is_stray=True)
    return _markup(whole, bare)


def _invokes(outer: str, prefix: str = "", labelled: bool = False) -> Layout:
    """<invoke name="f"><parameter name="a">1</parameter></invoke>, all in one outer tag."""
    parameters = Parameters(f'<{prefix}parameter name="', '">', f"</{prefix}parameter>")
    if labelled:
        labels = tuple((kind, '" string="false">') for kind in _OTHER_TYPES)
        parameters = replace(parameters, between='" string="true">', labels=labels)
    call = (f'<{prefix}invoke name="', NAME, '">', ARGUMENTS, f"</{prefix}invoke>")
    return Layout(f"<{outer}>", call, f"</{outer}>", between="", parameters=parameters)


def _pairs(prefix: str = "") -> Parameters:
    key, value = f"{prefix}arg_key>", f"{prefix}arg_value>"
    return Parameters(f"<{key}", f"</{key}<{value}", f"</{value}")


def _listed_pairs(prefix: str, *after_name: str) -> Markup:
    one, several = f"{prefix}tool_call>", f"{prefix}tool_calls>"
    call: tuple[str | Slot, ...] = (f"<{one}", NAME, *after_name, ARGUMENTS, f"</{one}")
    return _markup(Layout(f"<{several}", call, f"</{several}", "", "", _pairs(prefix)))


def _gemma(opener: str, closer: str, quote: str) -> Markup:
    dialect = Dialect(quote, bare_keys=True)
    return _markup(Layout(opener, ("call:", NAME, ARGUMENTS), closer, dialect=dialect))


def _deepseek(*call: str | Slot) -> Markup:
    def tag(name: str) -> str:
        return f"<{_BAR}{name.replace(' ', _LOW)}{_BAR}>"

    parts: list[str | Slot] = [tag("tool sep") if part == "|" else part for part in call]
    whole = (tag("tool call begin"), *parts, tag("tool call end"))
    end = tag("tool calls end")  # their templates leave it out after a single call
    return _markup(Layout(tag("tool calls begin"), whole, end, between="", may_omit_end=True))


def _harmony() -> Markup:
    """The recipient stands before the channel in the template, and after it in most replies."""
    body = (Maybe("<|constrain|>"), Maybe("json"), Maybe("code"), "<|message|>", ARGUMENTS)
    channel = ("<|channel|>", Maybe("commentary"), Maybe("analysis"))
    after = Layout("<|channel|>commentary to=functions.", (NAME, " ", *body), stop="<|call|>")
    return _markup(
        after,
        replace(after, opener="to=functions.", call=(NAME, *channel, *body)),
        _stray(replace(after, opener="<|channel|>analysis to=functions.")),
    )


def _kimi_k3() -> Markup:
    def closer(name: str) -> str:
        return f"<|close|>{name}<|sep|>"

    labels = [
        (kind, f'" type="{kind.replace("integer", "number")}"<|sep|>') for kind in _OTHER_TYPES
    ]
    parameters = Parameters(
        '<|open|>argument key="', '" type="string"<|sep|>', closer("argument"), labels=tuple(labels)
    )
    call = ('<|open|>call tool="', NAME, '" index="', ID, '"<|sep|>', ARGUMENTS, closer("call"))
    return _markup(Layout("<|open|>tools<|sep|>", call, closer("tools"), "", "", parameters))


def _minimax_m3() -> Markup:
    mark = "]<]minimax[>["
    parameters = Parameters(f"{mark}<", ">", f"{mark}</{KEY}>", item="item")
    call = (f'{mark}<invoke name="', NAME, '">', ARGUMENTS, f"{mark}</invoke>")
    return _markup(Layout(f"{mark}<tool_call>", call, f"{mark}</tool_call>", "", "", parameters))


def _muse() -> Markup:
    inner = _invokes("atem:function_calls", "atem:")
    call = (NAME, "<|message|>", inner.opener, *inner.call, inner.end)
    return _markup(replace(inner, opener="to=", call=call, end="", between=None, stop="<|eom|>"))


def _plamo() -> Markup:
    def tags(name: str) -> tuple[str, str]:
        return f"<|plamo:begin_tool_{name}:plamo|>", f"<|plamo:end_tool_{name}:plamo|>"

    several, one, name, arguments = map(tags, ("requests", "request", "name", "arguments"))
    head = f"{name[1]}{arguments[0]}<|plamo:constrain|>json<|plamo:msg|>"
    call = (one[0] + name[0], NAME, head, ARGUMENTS, arguments[1] + one[1])
    return _markup(Layout(several[0], call, several[1], between=""))


def _step3() -> Markup:
    begin, sep, end, opener, closer = (
        f"<{_BAR}tool_{name}{_BAR}>"
        for name in ("call_begin", "sep", "call_end", "calls_begin", "calls_end")
    )
    inner = _invokes("", "steptml:")
    call = (begin, Maybe(f"function{sep}"), *inner.call, end)
    return _markup(replace(inner, opener=opener, call=call, end=closer))


_BAR, _LOW = "\uff5c", "\u2581"  # DeepSeek's tokens have these for "|" and for a space
_DSML = f"{_BAR}DSML{_BAR}"
_MISTRAL_NAMED = Layout("[TOOL_CALLS]", (NAME, Maybe("[CALL_ID]", ID), Maybe("[ARGS]"), ARGUMENTS))
_MISTRAL_ARRAY = _array("[TOOL_CALLS]", call=CallObject(others=("id",)))
_MISTRAL_OBJECT = Layout("[TOOL_CALLS]", (_OBJECT,), is_stray=True)
_LLAMA = Layout("", (CallObject(arguments="parameters", others=("type",)),), between=";")
_COHERE = CallObject("tool_name", "parameters", ("tool_call_id",))
_INKLING = ("<|content_invoke_tool_json|>", CallObject(arguments="args"))
_KIMI = (
    *("<|tool_call_begin|>", "functions.", NAME, ":", ID),
    *("<|tool_call_argument_begin|>", ARGUMENTS, "<|tool_call_end|>"),
)

# The first of a format's names is the one that is reported when a template has that format.
_FORMATS: dict[str, Markup] = {
    "hermes qwen3_json granite4 ernie45 ripple": _wrapped("<tool_call>", "</tool_call>"),
    "qwen3_coder qwen3_xml qwen4 step3p5 step5 granite_toolcall_parser": _functions(
        "tool_call", "\n"
    ),
    "mimo": _functions("tool_call", ""),
    "seed_oss": _functions("seed:tool_call", ""),
    "zaya zaya_xml": _functions("zyphra_tool_call", "\n"),
    "glm47 glm45 ling3 poolside_v1": _markup(
        Layout("<tool_call>", (NAME, " ", ARGUMENTS), "</tool_call>", parameters=_pairs())
    ),
    "hy_v3": _listed_pairs("", "<tool_sep>"),
    "hy_v4": _listed_pairs("", " "),
    "k2_horizon": _listed_pairs("ifm|", " "),
    "gemma4": _gemma("<|tool_call>", "<tool_call|>", '<|"|>'),
    "functiongemma": _gemma("<start_function_call>", "<end_function_call>", "<escape>"),
    "openai": _harmony(),
    "deepseek_v3": _deepseek("function", "|", NAME, "\n```json", ARGUMENTS, "```"),
    "deepseek_v31": _deepseek(NAME, "|", ARGUMENTS),
    "deepseek_v32": _markup(_invokes(f"{_DSML}function_calls", _DSML, labelled=True)),
    "deepseek_v4": _markup(_invokes(f"{_DSML}tool_calls", _DSML, labelled=True)),
    "deepseek_v41": _markup(_invokes(f"{_DSML} calls", f"{_DSML} ", labelled=True)),
    "kimi_k2": Markup(
        (Layout("<|tool_calls_section_begin|>", _KIMI, "<|tool_calls_section_end|>", between=""),),
        ids="named",
    ),
    "kimi_k3": _kimi_k3(),
    "minimax_m2": _markup(_invokes("minimax:tool_call")),
    "minimax_m3": _minimax_m3(),
    "dots": _markup(_invokes("dots_function_call")),
    "muse muse_glimmer musespark": _muse(),
    "step3": _step3(),
    "minicpm5": _markup(
        Layout(
            '<function name="',
            (NAME, '">', ARGUMENTS),
            "</function>",
            parameters=Parameters('<param name="', '">', "</param>"),
        )
    ),
    "beam": _markup(
        Layout(
            "to=",
            (NAME, "<|channel|>analysis <|constrain|>xml<|message|>", ARGUMENTS),
            parameters=Parameters(
                '<rfl:parameter name="', '">', "</rfl:parameter>", padding=("\n", "\n")
            ),
            stop="<|end|>",
        )
    ),
    "inkling": _markup(
        Layout("", (NAME, *_INKLING), "<|end_message|>"),
        Layout(_INKLING[0], _INKLING[1:], "<|end_message|>"),
    ),
    "mistral": Markup((_MISTRAL_NAMED, _stray(_MISTRAL_ARRAY), _MISTRAL_OBJECT), ids="short"),
    "granite": _markup(
        _array("<|tool_call|>"),
        _stray(_array("<tool_call>")),
        Layout("<|tool_call|>", (_OBJECT,), is_stray=True),
        Layout("<tool_call>", (_OBJECT,), is_stray=True),
    ),
    "granite-20b-fc": _markup(Layout("<function_call>", (_OBJECT,))),
    "llama3_json llama4_json": _markup(_LLAMA, _stray(replace(_LLAMA, opener="<|python_tag|>"))),
    "pythonic llama4_pythonic": _markup(
        replace(_python("[", "", "]"), stop="<|python_end|>"),
        _stray(_python("<|python_start|>", "[", "] <|python_end|>")),
        _stray(_python("<|python_tag|>", "[", "]")),
    ),
    "lfm2": _markup(_python("<|tool_call_start|>", "[", "] <|tool_call_end|>")),
    "olmo3": _markup(_python("<function_calls>", "", "</function_calls>", between="")),
    "cohere_command4 cohere_command3": _markup(
        _array("<|START_ACTION|>", "<|END_ACTION|>", _COHERE)
    ),
    "apertus": _markup(
        Layout(
            "<|tools_prefix|>", ('{"', NAME, '":', ARGUMENTS, "}"), "] <|tools_suffix|>", "[", ","
        )
    ),
    "hunyuan_a13b": _markup(_array("<tool_calls>", "</tool_calls>")),
    "nemotron_json": _markup(_array("<TOOLCALL>", "</TOOLCALL>")),
    "longcat": _wrapped("<longcat_tool_call>", "</longcat_tool_call>"),
    "ergo": _wrapped("<ctrl3>", "<ctrl4>"),
    "internlm": _markup(
        Layout(
            "<|action_start|>", ("<|plugin|>", CallObject(arguments="parameters")), "<|action_end|>"
        )
    ),
    "gigachat3": _markup(
        Layout("<|function_call|>", (_OBJECT,)),
        Layout("<|message_sep|>\n\nfunction call<|role_sep|>", (_OBJECT,), is_stray=True),
    ),
    "phi4_mini_json": _markup(_array("functools")),
    "xlam": _markup(Layout("[", (_OBJECT,), "]", between=",")),
    "plamo3": _plamo(),
}

FORMATS = {name: markup for names, markup in _FORMATS.items() for name in names.split()}
# Mistral's format before version 11 of its tokenizer, which brought [ARGS].
MISTRAL_ARRAY = Markup((_MISTRAL_ARRAY, _stray(_MISTRAL_NAMED), _MISTRAL_OBJECT), ids="short")
# These stand for several spellings, so what the checkpoint shows comes before any entry above.
BY_CHECKPOINT = ("hf", "beam", "ernie5", "hy_v3", "hy_v4", "k2_horizon", "mimo", "minicpm5")
TOOL_PARSERS = tuple(sorted({*FORMATS, *BY_CHECKPOINT}))


def named(name: str, words: str) -> Markup | None:
    """`words` are those of the model's template and vocabulary."""
    return MISTRAL_ARRAY if name == "mistral" and "[ARGS]" not in words else FORMATS.get(name)
