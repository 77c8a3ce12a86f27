"""JSON schemas, rewritten around what llguidance would get wrong."""

import json
import math
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from paceline.grammar import schema
from paceline.grammar.backends.base import MAX_WHITESPACE
from paceline.grammar.errors import Unsupported
from paceline.grammar.schema.formats import FORMAT_PATTERNS
from paceline.grammar.schema.keywords import fits_int64, walk
from paceline.messages import GrammarSpec

_NO_UNICODE_ESCAPES = {"json_allowed_escapes": 'nrbtf"\\'}
_NEEDS_UNICODE_ESCAPE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
_NAMING = {"properties", "patternProperties", "required"}


def json_rule(grammar: GrammarSpec, document: Any) -> str:
    """The body of a Lark rule that matches the schema's values."""
    root = schema.prepare(document, _RULES, grammar.closed_objects)
    _remove_unusable_keys(root)
    options = _keep_keys_unescaped(root)
    if grammar.whitespace == "":
        options["whitespace_flexible"] = False
    else:
        options["whitespace_pattern"] = grammar.whitespace or rf"[ \t\r\n]{{1,{MAX_WHITESPACE}}}"
    return "%json " + json.dumps(root | {"x-guidance": options})


def _remove_unusable_keys(root: dict[str, Any]) -> None:
    """After the named properties, the library offers a comma for a key that fits a pattern, or
    for any other key. It does not check that such a key is left, and the comma is then a dead end.

    So a pattern that matches only names becomes those properties. All of the schema's names count,
    since `allOf` or `$ref` can bring any of them into one object.
    """
    parts = [part for part in walk(root) if "patternProperties" in part]
    names = list(dict.fromkeys(_names_in(root))) if parts else []
    for part in parts:
        # The library reads these two together only if no `anyOf` or the like stands between them.
        patterns, others = part.pop("patternProperties"), part.pop("additionalProperties", True)
        for pattern in list(patterns):
            probe = {"patternProperties": {pattern: True}, "additionalProperties": False}
            matched = list(filter(_KeyProbe(probe).allows, names))
            if not _KeyProbe(probe | {"properties": dict.fromkeys(matched, False)}).allows_any():
                value, properties = patterns.pop(pattern), part.setdefault("properties", {})
                for name in matched:
                    both = [properties[name], value] if name in properties else None
                    properties[name] = {"allOf": both} if both else value
        if patterns:
            part["patternProperties"] = patterns
            if not _KeyProbe({"patternProperties": dict.fromkeys(patterns, False)}).allows_any():
                others = False
        part["additionalProperties"] = others


def _keep_keys_unescaped(root: dict[str, Any]) -> dict[str, Any]:
    """The library takes "\\u0061" for another key than "a", and would let it have any value.

    It reads a pattern's keys without such escapes, so other keys are written as a pattern where
    that means the same. Elsewhere no string may have them. Returns the library's options.
    """
    parts = list(walk(root))
    exposed = [
        p for p in parts if p.keys() & _NAMING and p.get("additionalProperties") is not False
    ]
    if exposed and (
        any(part.keys() & {"patternProperties", "minProperties", "maxProperties"} for part in parts)
        or any(part.get("additionalProperties", True) not in (True, {}) for part in exposed)
    ):
        if any(isinstance(v, str) and _NEEDS_UNICODE_ESCAPE.search(v) for v in _constants(root)):
            raise Unsupported(
                "The guidance backend cannot write a control character of a const or enum in this "
                "schema. Give each object that names properties additionalProperties: false."
            )
        return dict(_NO_UNICODE_ESCAPES)
    for part in exposed:
        part.pop("additionalProperties", None)
        part |= {"patternProperties": {"^": True}, "additionalProperties": False}
    # Without this only control characters have escapes, so that \u00e9 turns into \u000e9.
    return {"json_allow_general_unicode_escapes": True}


class _KeyProbe:
    """Asks the library which keys an object may have, so that patterns are read its way.

    If it refuses the object, some unknown key counts as allowed: the real compile says why.
    """

    def __init__(self, keywords: dict[str, Any]) -> None:
        from llguidance import LLMatcher

        document = keywords | {"type": "object", "x-guidance": _NO_UNICODE_ESCAPES}
        lark = f"start: %json {json.dumps(document)}"
        self._matcher = LLMatcher(_byte_tokenizer(), lark, log_level=0)

    def allows(self, name: str) -> bool:
        return self._can_begin("{" + json.dumps(name, ensure_ascii=False))

    def allows_any(self) -> bool:
        return self._can_begin('{"') or self._matcher.is_error()

    def _can_begin(self, text: str) -> bool:
        data = list(text.encode(errors="replace"))
        return self._matcher.validate_tokens(data) == len(data)


@cache
def _byte_tokenizer() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def _names_in(root: dict[str, Any]) -> Iterator[str]:
    for part in walk(root):
        yield from part.get("properties", ())
        yield from part.get("required", ())
    for value in _constants(root):
        yield from value if isinstance(value, dict) else ()


def _constants(root: dict[str, Any]) -> Iterator[Any]:
    """Every value in a `const` or `enum`, at any depth."""
    pending = [part[key] for part in walk(root) for key in ("const", "enum") if key in part]
    while pending:
        yield (value := pending.pop())
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value


def _adapt(part: dict[str, Any]) -> str | None:
    if part.get("format") in FORMAT_PATTERNS and "pattern" not in part:
        part["pattern"] = f"^{FORMAT_PATTERNS[part.pop('format')]}$"
    elif part.get("format") in ("date", "time", "date-time"):
        exact = {"pattern": f"^{FORMAT_PATTERNS[part.pop('format')]}$"}
        part["allOf"] = [*part.get("allOf", ()), exact]
    is_open = part.get("additionalProperties") is not False or "patternProperties" in part
    if is_open and part.get("minProperties", 0) > len({*part.get("required", ())}) + 1:
        return "a minProperties that one property, written again and again, would seem to meet"
    return _round_bounds_inward(part)


def _keeps_integer(number: float) -> bool:
    """The library reads a number as a float, and casts that to 64 bits."""
    return fits_int64(number) and min(int(float(number)), 2**63 - 1) == number


def _round_bounds_inward(part: dict[str, Any]) -> str | None:
    """Where floats skip integers, the nearest one may be on the wrong side of a bound."""
    for keyword in sorted(schema.BOUNDS & part.keys()):
        bound, inward = part[keyword], math.inf if keyword.endswith("inimum") else -math.inf
        is_exact = abs(bound) < 2**53 or (keyword.startswith("m") and _keeps_integer(bound))
        if fits_int64(bound) and not is_exact:
            part[keyword] = bound = int(math.nextafter(bound, inward))
        if not fits_int64(bound) and (bound > 0) == (inward > 0):
            return f"a {keyword} that leaves no 64-bit integer"
    return None


_RULES = schema.Rules(
    "guidance",
    keywords=schema.BASIC_KEYWORDS
    | schema.BOUNDS
    | {"allOf", "multipleOf", "patternProperties", "minProperties", "maxProperties"},
    formats=schema.FORMATS,
    keeps_integer=_keeps_integer,
    adapt=_adapt,
)
