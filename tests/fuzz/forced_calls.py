"""From a tool's schema to a grammar and back: what the grammar allows parses as a valid call."""

import json

from paceline.exceptions import ValidationError
from paceline.messages import GrammarSpec
from tests.fuzz.matching import compiled, walk
from tests.fuzz.schemas import NAMES, is_forbidden, loads_unless_repeated, make_schema
from tests.text.replies import FORMATS, plan_for, tool

_LIKELY = [word.encode() for word in ("\n</parameter>", "</parameter>", "null", "None", "1", "\n")]


def check(choices):
    schema = make_schema(choices) if choices.one_in(4) else _parameters(choices)
    try:
        tools = [tool("f", schema, strict=True)]
        plan = plan_for(choices.pick(FORMATS), tools, "required", parallel=False)
        source = plan.constraint()["structural_tag"]
    except ValidationError:
        return "refused"
    new_matcher = compiled(GrammarSpec("structural_tag", source, whitespace=""))
    text = new_matcher and walk(new_matcher(), choices.generator(), _LIKELY)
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
