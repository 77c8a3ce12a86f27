"""From a tool's schema to a grammar and back: what the grammar allows parses as a valid call."""

import json

from paceline.exceptions import ValidationError
from paceline.messages import GrammarSpec
from paceline.text.reply.markup.catalog import FORMATS
from paceline.text.reply.markup.layout import KEY
from tests.fuzz.matching import compiled, walk
from tests.fuzz.schemas import NAMES, is_forbidden, loads_unless_repeated, make_schema
from tests.text.replies import plan_for, tool

_FORMATS = (*{markup: name for name, markup in FORMATS.items()}.values(), "mistral_array")
_WORDS = ("null", "None", "1", "\n")


def check(choices):
    schema = make_schema(choices) if choices.one_in(4) else _parameters(choices)
    try:
        tools = [tool("f", schema, strict=True)]
        plan = plan_for(name := choices.pick(_FORMATS), tools, "required", parallel=False)
        source = plan.constraint()["structural_tag"]
    except ValidationError:
        return "refused"
    new_matcher = compiled(GrammarSpec("structural_tag", source, whitespace=""))
    markers = FORMATS[name.removesuffix("_array")].markers
    likely = [word.replace(KEY, "a").encode() for word in (*_WORDS, *markers)]
    text = new_matcher and walk(new_matcher(), choices.generator(), likely, longest=900)
    if text is None:
        return "translated"
    reply = plan.parser("").parse(text)
    assert [call.name for call in reply.calls] == ["f"] and not reply.content, (schema, text)
    arguments = loads_unless_repeated(reply.calls[0].arguments)
    assert arguments is NotImplemented or not is_forbidden(arguments, schema), (schema, text)
    return "called"


def _parameters(choices):
    names = choices.some(lambda: choices.pick(NAMES), 3, least=1)
    properties = {name: make_schema(choices, choices.below(2)) for name in names}
    schema = {"properties": properties, "required": list(properties)[choices.below(3) :]}
    if "#/$defs" in json.dumps(schema):
        schema["$defs"] = {name: make_schema(choices, 1) for name in ("a", "b", "a/b")}
    return schema
