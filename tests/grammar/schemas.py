"""Small schemas, each aimed at something that a grammar library may skip or get wrong."""

INTEGER, STRING, BOOLEAN, NULL = ({"type": t} for t in ("integer", "string", "boolean", "null"))
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def closed(**properties):
    return record(**properties) | {"additionalProperties": False}


def array(items, **more):
    return {"type": "array", "items": items, **more}


OPTIONAL = {"type": "object", "properties": {"a": NULL, "b": NULL, "c": NULL}}
NODE = {"type": "object", "properties": {"n": NULL, "next": {"$ref": "#/$defs/node"}}}

# Every backend takes all of these.
ENFORCEABLE = {
    "bounds": array({"type": "integer", "minimum": -3, "exclusiveMaximum": 12}, minItems=1),
    "fraction bounds": closed(a={"type": "number", "exclusiveMinimum": 0.25, "maximum": 0.5}),
    "draft 4 bounds": DRAFT_4 | INTEGER | {"minimum": 0, "maximum": 2, "exclusiveMinimum": True},
    "multiple": closed(a={"type": "integer", "multipleOf": 7}),
    "integers": array(INTEGER, minItems=3),
    "numbers": array({"type": "number"}, minItems=2),
    "lengths": closed(a=STRING | {"minLength": 3, "maxLength": 5}),
    "empty string": STRING | {"maxLength": 0},
    "counts": array(NULL, minItems=2, maxItems=3),
    "counted strings": array(STRING, minItems=3, maxItems=4),
    "counted objects": array(closed(a=BOOLEAN), minItems=3, maxItems=3),
    "counted lists": array(array(INTEGER, maxItems=1), minItems=2, maxItems=2),
    "counted unions": array({"anyOf": [closed(a=NULL), INTEGER]}, minItems=2, maxItems=2),
    "empty array": array(NULL, maxItems=0),
    "tuple": {"type": "array", "prefixItems": [BOOLEAN, NULL], "items": False, "minItems": 1},
    "draft 4 tuple": DRAFT_4 | array([BOOLEAN, NULL], additionalItems=INTEGER, minItems=3),
    "pattern": STRING | {"pattern": r"^[a-c]\d$"},
    "alternatives": STRING | {"pattern": "^ab$|^cd$"},
    "bare alternatives": STRING | {"pattern": "^(ab|cd)$"},
    "optional group": STRING | {"pattern": "^a(b[0-9]+)?$"},
    "nested range": STRING | {"pattern": "^(ab+){0,1}c$"},
    "date-time": STRING | {"format": "date-time"},
    "any character": STRING | {"pattern": "^.{2}$"},
    "pattern and length": STRING | {"pattern": "^[ab]+$", "maxLength": 2},
    "uuid": STRING | {"format": "uuid"},
    "date": STRING | {"format": "date"},
    "ipv6": STRING | {"format": "ipv6"},
    "ipv4": STRING | {"format": "ipv4"},
    "unknown format": STRING | {"format": "topic", "maxLength": 2},
    "enum and type": {"type": "string", "enum": ["a", 1, None]},
    "enum and length": {"enum": ["a", "long"], "minLength": 2},
    "escapes": {"enum": ['a"b', "c\\d", "é\n"]},
    "escaped name": closed(**{'a"b': NULL}),
    "mixed enum": {"enum": [1.5, True, None, [1], {"a": 1}]},
    "const": closed(a={"const": "x"}, b={"const": 3}),
    "several types": array({"type": ["string", "null"], "maxLength": 1}, minItems=2),
    "no type": {"properties": {"a": BOOLEAN}, "required": ["a"]},
    "required only": {"type": "object", "required": ["a"], "additionalProperties": NULL},
    "optional": OPTIONAL | {"required": ["b"], "additionalProperties": False},
    "anything": closed(a=True),
    "open object": record(a=BOOLEAN),
    "banned property": {"type": "object", "properties": {"a": False, "b": NULL}},
    "no properties": {"type": "object", "additionalProperties": False},
    "map": {"type": "object", "additionalProperties": BOOLEAN},
    "pattern properties": {
        "type": "object",
        "patternProperties": {"^x[0-9]$": NULL},
        "additionalProperties": False,
    },
    "pattern of one name": closed(a=NULL, b=NULL) | {"patternProperties": {"^a$": True}},
    "pattern of required names": {
        "type": "object",
        "required": ["a", "b"],
        "patternProperties": {"^(a|b)$": BOOLEAN},
        "additionalProperties": False,
    },
    "pattern of names elsewhere": {
        "allOf": [
            {"patternProperties": {"^[ab]$": NULL}, "additionalProperties": False},
            record(a=True, b=True),
        ]
    },
    "pattern of no name": closed(a=NULL) | {"patternProperties": {r"[^\s\S]": True}},
    "pattern of every name": {"type": "object", "patternProperties": {".*": False}},
    "open patterns": record(a=NULL) | {"patternProperties": {"^[a-z]+$": NULL}},
    "typed others": record(a=NULL) | {"additionalProperties": BOOLEAN},
    "endless option": {
        "type": "object",
        "properties": {"a": {"$ref": "#/$defs/chain"}, "b": {"$ref": "#/$defs/circle"}},
        "additionalProperties": False,
        "$defs": {
            "chain": record(a={"$ref": "#/$defs/chain"}),
            "circle": {"$ref": "#/$defs/circle"},
        },
    },
    "keyword names": closed(type=NULL, format=BOOLEAN, enum=NULL),
    "any of": record(a=BOOLEAN) | {"anyOf": [record(b=NULL), record(c=NULL)]},
    "all of": {"allOf": [record(a=BOOLEAN), record(b=NULL)]},
    "ref and sibling": {"$defs": {"s": STRING}, "$ref": "#/$defs/s", "maxLength": 1},
    "recursion": {"$defs": {"node": NODE | {"required": ["n"]}}, "$ref": "#/$defs/node"},
    "root recursion": array({"$ref": "#"}, maxItems=2),
    "anchor": closed(a={"$ref": "#flag"}) | {"$defs": {"x": BOOLEAN | {"$anchor": "flag"}}},
    "one of types": {"oneOf": [NULL, BOOLEAN]},
    "one of tags": {"oneOf": [closed(k={"const": "a"}), closed(k={"const": "b"}, v=NULL)]},
    "one of ranges": INTEGER | {"oneOf": [{"maximum": 2}, {"exclusiveMinimum": 2}]},
    "one of required": OPTIONAL | {"oneOf": [{"required": ["a"]}, {"required": ["b", "c"]}]},
    "not required": OPTIONAL | {"not": {"required": ["a", "b"]}},
    "if required": OPTIONAL | {"if": {"required": ["a"]}, "then": {"required": ["c"]}},
    "dependency": OPTIONAL | {"dependentRequired": {"a": ["c"]}},
    "one of optional tags": {
        "oneOf": [{"type": "object", "properties": {"k": {"const": k}}} for k in "ab"]
    },
    "one of constants": {"oneOf": [{"enum": [1, 2]}, {"enum": [2.0, 3]}]},
    "look-ahead": STRING | {"pattern": r"^(?!a)(?=.*b)[abc]{2,3}$"},
    "several patterns": STRING | {"allOf": [{"pattern": "^a"}, {"pattern": "z$"}], "maxLength": 3},
    "format and pattern": STRING | {"format": "uuid", "pattern": "^[0-3-]+$"},
    "set": array({"enum": ["a", "b", 1]}, uniqueItems=True, minItems=2),
    "set of booleans": array(BOOLEAN, uniqueItems=True, maxItems=2),
    "set of few strings": array(STRING | {"pattern": "^a[bc]?$"}, uniqueItems=True, minItems=2),
    "set of integers": array(
        INTEGER | {"minimum": -1, "maximum": 70}, uniqueItems=True, minItems=9
    ),
    "several keys": {"propertyNames": {"pattern": "^[abc]$"}, "additionalProperties": NULL}
    | {"type": "object", "minProperties": 3},
    "listed keys": {"type": "object", "propertyNames": {"enum": ["a", "b"]}}
    | {"additionalProperties": NULL, "minProperties": 2},
    "short keys": {"propertyNames": {"maxLength": 1}, "additionalProperties": NULL},
    "two of three": OPTIONAL | {"minProperties": 2, "maxProperties": 2},
    "one more key": record(a=NULL) | {"minProperties": 2, "patternProperties": {"^x.$": NULL}},
    "evaluated": {"allOf": [record(a=NULL), record(b=NULL)], "unevaluatedProperties": False},
    "quarters": array({"type": "number", "multipleOf": 0.25, "minimum": -1, "maximum": 120.5}),
}

# In each, no value that fits the rest can break the keyword that names it.
SIX = closed(**dict.fromkeys("abcdef", NULL))
UNBREAKABLE = {
    "minProperties": SIX | {"minProperties": 1, "maxProperties": 10},
    "maxProperties": OPTIONAL | {"additionalProperties": False, "maxProperties": 3},
    "propertyNames": SIX | {"propertyNames": {"pattern": "^[a-z]$"}},
    "patternProperties": SIX | {"patternProperties": {"^[ab]$": NULL}},
    "dependentRequired": SIX | {"dependentRequired": {"a": ["b"], "z": ["y"]}},
    "dependentSchemas": SIX | {"dependentSchemas": {"z": {"not": {"const": 1}}}},
    "unevaluatedProperties": SIX | {"unevaluatedProperties": False, "anyOf": [{}]},
    "unevaluatedItems": {"allOf": [array(NULL)], "unevaluatedItems": False},
    "not": SIX | {"not": {"type": "object", "required": ["z"], "minProperties": 9}},
    "not of another type": STRING | {"not": {"enum": [1, None]}},
    "not beside enum": {"enum": ["a", "b"], "not": {"const": "c"}},
    "if never": SIX | {"if": {"properties": {"a": INTEGER}}, "then": False},
    "if with no effect": SIX | {"if": {"minProperties": 3}, "then": {"required": ["a"]}},
    "uniqueItems": array(STRING, uniqueItems=True, maxItems=1),
    "uniqueItems in a tuple": {"prefixItems": [NULL, STRING], "items": False}
    | {"type": "array", "minItems": 2, "uniqueItems": True},
    "contains": array(INTEGER, minItems=1, contains={"type": "number"}),
    "minContains": array(INTEGER, contains={"const": 1}, minContains=0),
    "multipleOf": INTEGER | {"multipleOf": 0.5},
    "minimum beside enum": {"enum": [1, 2], "minimum": 0, "multipleOf": 1},
    "pattern beside const": {"const": "ab", "pattern": "^a", "maxLength": 2, "format": "hostname"},
    "maxLength beside format": STRING | {"format": "uuid", "maxLength": 36},
    "of another type": {"$defs": {"n": NULL}, "$ref": "#/$defs/n", "contains": NULL},
    "where no item goes": array({"not": {"const": 1}}, maxItems=0),
}

# No backend takes these. Each is refused with this word.
REFUSED = {
    "uniqueItems": array(array(NULL), uniqueItems=True, minItems=2),
    "contains": array(BOOLEAN, contains={"const": True}),
    "not": {"not": {"const": 1}},
    "if": {"if": {"const": 1}, "then": False},
    "unevaluatedProperties": {"anyOf": [record(a=NULL), {}], "unevaluatedProperties": False},
    "oneOf": {"oneOf": [INTEGER, {"type": "number"}]},
    "$dynamicRef": {"$dynamicRef": "#a"},
    "$ref": {"$ref": "other.json#/a"},
}
