"""JSON schemas: refused with a GrammarError, or compiled to allow nothing that they forbid.

A lenient grammar is never refused, and allows all that they do.
"""

import json
import re
import traceback

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable

from paceline.grammar.schema import FORMATS, keywords
from paceline.messages import GrammarSpec
from tests.fuzz.matching import accepts, compiled, translations, walk

NAMES = "a", "b", "ab", "", 'q"', "é", "$ref", "type", "enum", "default", "title", "a/b"
_TYPES = sorted(keywords.TYPES)
_PATTERNS = "^a", "^ab?$", "^b", "a|b", "^[ab]+$", "^a*$", "b$", "^(a|b){2}$", "[", ""
_PATTERNS += "^a$", "^(a|b)$"
_REFERENCES = "#/$defs/a", "#/$defs/b", "#", "#/properties/a", "#/anyOf/0", "#/$defs/a~1b", "#x", ""
_CLOSINGS = None, False, None, True
_KEYWORDS = sorted(keywords.KEYWORDS | {"$defs", "$anchor", "dependencies", "title", "default"})
_COMMON = ("type", "type", "properties", "required", "anyOf", "oneOf", "enum", "const", "$ref")
_COMMON += ("items", "additionalProperties", "allOf")


def make_schema(choices, depth=3):
    """Now and then a keyword has a value of the wrong kind."""
    if depth < 3 and choices.one_in(12):
        return choices.one_in(2)
    schema = {}
    for _ in range(1 + choices.below(3)):
        keyword = choices.pick(_KEYWORDS if choices.one_in(3) else _COMMON)
        is_wrong = choices.one_in(24)
        schema[keyword] = choices.value(NAMES) if is_wrong else _entry(choices, keyword, depth)
    if depth == 3 and "#/$defs" in json.dumps(schema):
        schema["$defs"] = {name: make_schema(choices, 1) for name in ("a", "b", "a/b")}
    return schema


def _entry(choices, keyword, depth):
    def inner():
        return make_schema(choices, depth - 1) if depth else {"type": choices.pick(_TYPES)}

    def names():
        return list(dict.fromkeys(choices.some(lambda: _name(choices), 2)))

    if keyword in keywords.HOLD_ONE:
        return inner()
    if keyword in keywords.HOLD_LIST:
        return choices.some(inner, 3, least=1)
    if keyword == "patternProperties":
        return {choices.pick(_PATTERNS): inner()}
    if keyword in (*keywords.HOLD_MAP, "$defs"):
        return {name: inner() for name in names()}
    if keyword in keywords.COUNTS:
        return choices.below(4)
    if keyword in keywords.NUMBERS:
        return choices.number()
    makers = {
        "type": lambda: choices.pick(_TYPES) if choices.below(4) else _TYPES[choices.below(7) :: 3],
        "enum": lambda: choices.some(lambda: choices.value(NAMES, 1), 3, least=1),
        "required": names,
        "dependentRequired": lambda: {_name(choices): names()},
        "dependencies": lambda: {_name(choices): choices.pick((names, inner))()},
        "pattern": lambda: choices.pick(_PATTERNS),
        "format": lambda: choices.pick(sorted(FORMATS)),
        "uniqueItems": lambda: choices.one_in(2),
        "$ref": lambda: choices.pick(_REFERENCES),
        "$anchor": lambda: "x",
    }
    return makers.get(keyword, lambda: choices.value(NAMES))()


def _name(choices):
    return choices.pick(NAMES if choices.one_in(2) else NAMES[:2])


def _follow(validator, reference, value, schema):
    """Stops a circle early: at Python's own limit, a library of jsonschema's would panic."""
    if sum(1 for _ in traceback.walk_stack(None)) > 400:
        raise RecursionError
    return _STANDARD.VALIDATORS["$ref"](validator, reference, value, schema)


_STANDARD = jsonschema.Draft202012Validator
_Validator = jsonschema.validators.extend(_STANDARD, {"$ref": _follow})


def fits(value, schema):
    """None where the standard has no answer: a malformed schema, or a circle of references."""
    try:
        is_valid = _Validator(schema, registry=Registry()).is_valid(value)  # it fetches nothing
    except (RecursionError, Unresolvable, OverflowError):
        return None
    except Exception:
        if _is_well_formed(schema):
            raise
        return None
    return is_valid


def is_forbidden(value, schema):
    return fits(value, schema) is False and _is_well_formed(schema)


def _is_well_formed(schema):
    """Slow, so it is asked last."""
    try:
        _STANDARD.check_schema(schema)
    except jsonschema.SchemaError:
        return False
    return True


def check(choices):
    schema = make_schema(choices)
    grammar = GrammarSpec("json", json.dumps(schema), closed_objects=choices.pick(_CLOSINGS))
    translations(grammar)
    new_matcher, lenient = compiled(grammar), compiled(_lenient(schema))
    assert lenient, schema
    for value in choices.some(lambda: choices.value(NAMES), 6, least=2):
        text = json.dumps(value, ensure_ascii=False)
        if new_matcher and accepts(new_matcher(), text):
            assert not is_forbidden(value, schema), (schema, value)
        if not accepts(lenient(), text) and "format" not in grammar.source:
            assert not (fits(value, schema) and _is_well_formed(schema)), (schema, value)
    if not new_matcher:
        return "refused"
    text = walk(new_matcher(), choices.generator(), [name.encode() for name in NAMES])
    if text is None:
        return "compiled"
    if "multipleOf" in grammar.source and re.search(r"\d{16}", text):
        return "written"  # the validator divides floats
    value = loads_unless_repeated(text)
    assert value is NotImplemented or not is_forbidden(value, schema), (schema, text)
    return "written"


def _lenient(schema):
    tag = {"format": {"type": "json_schema", "json_schema": schema, "lenient": True}}
    return GrammarSpec("structural_tag", json.dumps(tag))


def loads_unless_repeated(text):
    """NotImplemented if an object names a property twice, or a number loses digits as a float."""
    is_exact = True

    def as_object(pairs):
        nonlocal is_exact
        is_exact &= len(dict(pairs)) == len(pairs)
        return dict(pairs)

    def as_float(digits):
        nonlocal is_exact
        is_exact &= len(digits) < 15 and "e" not in digits.lower()
        return float(digits)

    value = json.loads(text, object_pairs_hook=as_object, parse_float=as_float)
    return value if is_exact else NotImplemented
