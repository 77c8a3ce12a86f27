"""Tools, and calls to them written in each format as its models write them."""

import json
import re
from dataclasses import replace

from paceline.text.reply import ReplyFormat, ReplyPlan
from paceline.text.reply.markup import catalog

# One format for each way to write a name, a list of calls or a value.
FORMATS = (
    *("hermes", "granite", "llama3_json", "mistral", "mistral_array", "pythonic", "qwen3_coder"),
    *("glm47", "gemma4", "openai", "deepseek_v3", "deepseek_v4", "kimi_k2", "kimi_k3"),
    *("minimax_m2", "minimax_m3", "lfm2", "seed_oss", "muse", "apertus", "cohere_command4"),
)
_M3 = "]<]minimax[>["
_DSML = "\uff5cDSML\uff5c"
# Formats whose strings have no escapes, so that one cannot hold this text.
STRING_ENDS = {
    **dict.fromkeys(("qwen3_coder", "minimax_m2", "seed_oss"), "</parameter>"),
    "glm47": "</arg_value>",
    "gemma4": '<|"|>',
    "deepseek_v4": f"</{_DSML}parameter>",
    "kimi_k3": "<|close|>argument<|sep|>",
    "minimax_m3": _M3,
    "muse": "</atem:parameter>",
}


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
    return replace(chosen, markup=catalog.FORMATS[name])


def plan_for(name, tools=TOOLS, tool_choice="auto", reasoning=None, **options):
    return ReplyPlan(reply_format(name, reasoning), tools, tool_choice, **options)


def write_calls(name, calls):
    def objects(key="arguments"):
        return [_json({"name": function, key: arguments}) for function, arguments in calls]

    def each(form, parameter="", between="", value=_bare):
        """The calls, by patterns for a call and for one of its parameters."""

        def filled(pattern, **fields):
            return re.sub(r"\$(\w+)", lambda field: str(fields[field[1]]), pattern)

        def written(key, given):
            flag = str(isinstance(given, str)).lower()
            return filled(parameter, key=key, value=value(given), flag=flag, type=_type(given))

        return between.join(
            filled(
                form,
                name=function,
                index=index,
                json=_json(arguments),
                parameters="".join(written(*pair) for pair in arguments.items()),
            )
            for index, (function, arguments) in enumerate(calls)
        )

    invoke = '<invoke name="$name">\n$parameters</invoke>\n'
    parameter = '<parameter name="$key">$value</parameter>\n'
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
        case "lfm2":
            listed = ", ".join(_python_call(*call, repr) for call in calls)
            return f"<|tool_call_start|>[{listed}]<|tool_call_end|>"
        case "qwen3_coder":
            call = "<tool_call>\n<function=$name>\n$parameters</function>\n</tool_call>"
            return each(call, "<parameter=$key>\n$value\n</parameter>\n", "\n", _printed)
        case "seed_oss":
            call = "<seed:tool_call>\n<function=$name>\n$parameters</function>\n</seed:tool_call>"
            return each(call, "<parameter=$key>$value</parameter>\n", "\n", _printed)
        case "glm47":
            pair = "<arg_key>$key</arg_key><arg_value>$value</arg_value>"
            return each("<tool_call>$name$parameters</tool_call>", pair)
        case "gemma4":
            return "".join(f"<|tool_call>call:{f}{_gemma(given)}<tool_call|>" for f, given in calls)
        case "openai":
            head = "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>"
            return each(f"{head}$json", between="<|call|>")
        case "deepseek_v3":
            call = _deepseek("<|tool call begin|>function<|tool sep|>$name\n```json\n$json\n```")
            listed = each(call + _deepseek("<|tool call end|>"), between="\n")
            return _deepseek("<|tool calls begin|>") + listed + _deepseek("<|tool calls end|>")
        case "deepseek_v4":
            labelled = parameter.replace('">', '" string="$flag">')
            listed = each(_prefixed(invoke, _DSML), _prefixed(labelled, _DSML))
            return f"<{_DSML}tool_calls>\n{listed}</{_DSML}tool_calls>"
        case "minimax_m2":
            return f"<minimax:tool_call>\n{each(invoke, parameter)}</minimax:tool_call>"
        case "muse":
            block = _prefixed(f"<function_calls>\n{invoke}</function_calls>", "atem:")
            return each(f"to=$name<|message|>{block}", _prefixed(parameter, "atem:"), "<|eom|>")
        case "minimax_m3":
            element = f"{_M3}<$key>$value{_M3}</$key>\n"
            listed = each(invoke.replace("<", f"{_M3}<"), element, value=_elements)
            return f"{_M3}<tool_call>\n{listed}{_M3}</tool_call>"
        case "kimi_k2":
            call = "functions.$name:$index<|tool_call_argument_begin|>$json"
            listed = each(f"<|tool_call_begin|>{call}<|tool_call_end|>")
            return f"<|tool_calls_section_begin|>{listed}<|tool_calls_section_end|>"
        case "kimi_k3":
            listed = each(
                '<|open|>call tool="$name" index="$index"<|sep|>$parameters<|close|>call<|sep|>',
                '<|open|>argument key="$key" type="$type"<|sep|>$value<|close|>argument<|sep|>',
            )
            return f"<|open|>tools<|sep|>{listed}<|close|>tools<|sep|>"
        case "apertus":
            listed = each('{"$name": $json}', between=", ")
            return f"<|tools_prefix|>[{listed}]<|tools_suffix|>"
    call = '{"tool_call_id": "$index", "tool_name": "$name", "parameters": $json}'
    return "<|START_ACTION|>[\n    " + each(call, between=",\n    ") + "\n]<|END_ACTION|>"


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _bare(value):
    return value if isinstance(value, str) else _json(value)


def _printed(value):
    return _json(value) if isinstance(value, dict | list) else str(value)


def _type(value):
    names = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
    return names.get(type(value), "number")


def _prefixed(markup, prefix):
    return re.sub("</?", lambda opener: opener[0] + prefix, markup)


def _deepseek(text):
    return text.replace("|", "\uff5c").replace(" ", "\u2581")


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def _elements(value):
    if not isinstance(value, dict | list):
        return _bare(value)
    pairs = value.items() if isinstance(value, dict) else [("item", item) for item in value]
    return "".join(f"{_M3}<{key}>{_elements(inner)}{_M3}</{key}>" for key, inner in pairs)


def _python_call(function, arguments, spell=_json):
    def written(value):
        return repr(value) if value is None or isinstance(value, bool) else spell(value)

    return f"{function}({', '.join(f'{key}={written(v)}' for key, v in arguments.items())})"


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.calls]
