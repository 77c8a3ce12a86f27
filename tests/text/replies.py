"""Tools, and calls to them written in each format as its models write them."""

import json

from paceline.text.reply import TOOL_PARSERS, ReplyFormat, ReplyPlan

FORMATS = (
    "hermes",
    "granite",
    "llama3_json",
    "mistral",
    "mistral_array",
    "pythonic",
    "qwen3_coder",
)


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def named(name):
    return {"type": "function", "function": {"name": name}}


SAVE = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "ratio": {"type": "number"},
        "force": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "place": {"$ref": "#/$defs/Place"},
    },
    "$defs": {"Place": {"type": "object", "properties": {"city": {"type": "string"}}}},
}
TOOLS = [tool("save", SAVE), tool("ping"), tool("save.all", SAVE)]


def reply_format(name, reasoning=None):
    """Only a template or a vocabulary with [ARGS] chooses Mistral's newer form."""
    chosen = ReplyFormat.choose(None, None, reasoning, None, name.removesuffix("_array"))
    if name != "mistral":
        return chosen
    return ReplyFormat(chosen.reasoning, name, TOOL_PARSERS[name])


def plan_for(name, tools=TOOLS, tool_choice="auto", reasoning=None, **options):
    return ReplyPlan(reply_format(name, reasoning), tools, tool_choice, **options)


def write_calls(name, calls):
    def objects(key="arguments"):
        return [_json({"name": function, key: arguments}) for function, arguments in calls]

    match name:
        case "hermes":
            return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects())
        case "granite":
            return f"<|tool_call|>[{', '.join(objects())}]"
        case "llama3_json":
            return "; ".join(objects("parameters"))
        case "mistral":
            return "".join(f"[TOOL_CALLS]{f}[ARGS]{_json(arguments)}" for f, arguments in calls)
        case "mistral_array":
            return f"[TOOL_CALLS] [{', '.join(objects())}]"
        case "pythonic":
            return f"[{', '.join(_python_call(*call) for call in calls)}]"
    return "\n".join(_xml_call(*call) for call in calls)


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _python_call(function, arguments):
    def written(value):
        return repr(value) if value is None or isinstance(value, bool) else _json(value)

    return f"{function}({', '.join(f'{key}={written(v)}' for key, v in arguments.items())})"


def _xml_call(function, arguments):
    lines = ["<tool_call>", f"<function={function}>"]
    for key, value in arguments.items():
        text = _json(value) if isinstance(value, dict | list) else str(value)
        lines += [f"<parameter={key}>", text, "</parameter>"]
    return "\n".join([*lines, "</function>", "</tool_call>"])


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.calls]
