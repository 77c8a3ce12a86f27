"""Taking a tool's JSON schema apart, for formats that write each parameter by itself.

A schema is the caller's and may be anything, so nothing here trusts its shape.
"""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from paceline.exceptions import ValidationError

Schema = dict[str, Any]

MAX_DEPTH = 64
MAX_COPIED_CHARS = 2**22
MAX_COPY_SECONDS = 10  # of processor time
TYPES = frozenset(("string", "number", "integer", "boolean", "null", "array", "object"))

_MAX_BRANCHES = 256
_MAX_KEYWORDS = 64
_CHARS_PER_NODE = 16
_DATA = ("const", "enum", "dependentRequired")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_ROOT_ONLY = ("$defs", "definitions", "$id", "$schema")
# Keywords that bear on an object as a whole, which no list of parameters can express.
_ADDING_PARAMETERS: tuple[str, ...] = ("allOf", "oneOf", "anyOf", "$ref", "if", "enum", "const")
_ADDING_PARAMETERS += ("dependencies", "dependentSchemas", "patternProperties")
_NARROWING = ("not", "minProperties", "maxProperties", "dependentRequired", "propertyNames")
_ANNOTATIONS = frozenset(
    ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly")
).union(("$comment", "discriminator"), _ROOT_ONLY)
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}


class Unenforceable(Exception):
    """The message names what in a schema cannot be held to in this format."""


@dataclass(frozen=True)
class Parameter:
    name: str
    schema: Any
    required: bool


@dataclass(frozen=True)
class Signature:
    parameters: list[Parameter]
    others: Any  # the schema of parameters with any other name, or False
    names: list[str]  # all that are declared, even as forbidden


def check_depth(tool_name: str, schema: Schema) -> None:
    level: list[Any] = [schema]
    for _ in range(MAX_DEPTH):
        inner = (node.values() if isinstance(node, dict) else node for node in level)
        level = [node for nodes in inner for node in nodes if isinstance(node, dict | list)]
        if not level:
            return
    raise ValidationError(
        f"The parameters of {tool_name!r} nest over {MAX_DEPTH} deep. Flatten them with $defs.",
        parameter="tools",
    )


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def rules(schema: Schema) -> set[str]:
    """The keywords that may restrict a value."""
    return {key for key in schema if key not in _ANNOTATIONS and not key.startswith("x-")}


def branches(schema: Any, root: Schema, union: tuple[str, ...] = ("anyOf",)) -> list[Schema]:
    """Alternatives whose union is the schema, with references, anyOf and lists of types undone.

    A keyword that cannot be undone exactly stays in its branch, and a schema of too many parts
    stays whole.
    """
    done: list[Schema] = []
    waiting, parts_seen = [schema], 0
    while waiting:
        node = waiting.pop()
        if not isinstance(node, dict):
            done += [] if node is False else [{}]
        elif (parts := _split(node, root, union)) is None:
            done.append(node)
        elif (parts_seen := parts_seen + len(parts)) > _MAX_BRANCHES:
            return [schema]
        else:
            waiting += reversed(parts)
    return done


def _split(node: Schema, root: Schema, union: tuple[str, ...]) -> list[Schema] | None:
    options: Any
    match node:
        case {"$ref": str(pointer)}:
            key, options = "$ref", [_follow(pointer, root)]
        case {"allOf": [only]}:
            key, options = "allOf", [only]
        case {"type": list(kinds)}:
            key, options = "type", [{"type": kind} for kind in kinds[: _MAX_BRANCHES + 1]]
        case _:
            key = next(filter(node.__contains__, union), "")
            options = node.get(key) if key else None
    if not isinstance(options, list) or len(options) > _MAX_BRANCHES:
        return None
    if not all(isinstance(part, dict) and len(part) <= _MAX_KEYWORDS for part in (node, *options)):
        return None
    rest = {name: node[name] for name in rules(node) if name != key}
    if not all(_can_merge(rest, option) for option in options):
        return None
    return [rest | option for option in options]


def _can_merge(one: Schema, other: Schema) -> bool:
    closes = "additionalProperties"  # it looks only at the properties beside it
    if (closes in one and "properties" in other) or (closes in other and "properties" in one):
        return False
    return all(one[key] == other[key] for key in one.keys() & other.keys())


def _follow(pointer: str, root: Schema) -> Any:
    """None if the pointer leads nowhere in this schema."""
    if pointer not in ("", "#") and not pointer.startswith("#/"):
        return None
    node: Any = root
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(node, dict):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(node, list) and step.isdecimal() and int(step[:9]) < len(node):
            node = node[int(step[:9])]
        else:
            return None
    return node


def types(schema: Any, root: Schema) -> frozenset[str]:
    """The types that a value may have. Where the schema does not say plainly, all of them."""
    return frozenset().union(*map(own_types, branches(schema, root, ("anyOf", "oneOf"))))


def own_types(branch: Schema) -> frozenset[str]:
    match branch:
        case {"type": str(kind)} if kind in TYPES:
            return frozenset((kind, "integer") if kind == "number" else (kind,))
        case {"const": value}:
            return frozenset((type_of(value),))
        case {"enum": list(values)}:
            return frozenset(map(type_of, values))
    return TYPES


def listed(branch: Schema) -> list[Any] | None:
    """The values of its const or enum, if it has one."""
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else None


def allows_null(branch: Schema) -> bool:
    return "null" in own_types(branch) and None in (listed(branch) or [None])


def count(branch: Schema, keyword: str) -> int | None:
    """The value of a keyword such as minLength, if it is a count."""
    value = branch.get(keyword)
    return value if type(value) is int and value >= 0 else None


def item_schema(schema: Any, root: Schema) -> Any:
    found = [form["items"] for form in branches(schema, root) if "items" in form]
    return found[0] if len(found) == 1 else {}


def parameter_schema(name: str, schema: Any, root: Schema) -> Any:
    """What any form of the object allows for this name."""
    found = []
    for form in branches(schema, root, ("anyOf", "oneOf")):
        declared = form.get("properties")
        if isinstance(declared, dict) and name in declared:
            found.append(declared[name])
        elif isinstance(others := form.get("additionalProperties"), dict):
            found.append(others)
    return found[0] if len(found) == 1 else {"anyOf": found} if found else {}


def signatures(schema: Any, root: Schema, strict: bool) -> Iterator[Signature]:
    """The forms that an object may take. One that declares properties has others only if it
    says so and is not strict.
    """
    across = _ADDING_PARAMETERS + _NARROWING if strict else _ADDING_PARAMETERS
    for form in branches(schema, root, ("anyOf",) if strict else ("anyOf", "oneOf")):
        if keyword := next((key for key in across if key in form), None):
            raise Unenforceable(f"{keyword} at the top level")
        declared, required = form.get("properties", {}), form.get("required", [])
        if not isinstance(declared, dict):
            raise Unenforceable("a value of properties that is not an object")
        if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
            raise Unenforceable("a value of required that is not a list of names")
        others = form.get("additionalProperties", form.get("unevaluatedProperties"))
        undeclared = dict.fromkeys(required, True if others is None else others)
        named = declared | {name: undeclared[name] for name in undeclared if name not in declared}
        if not all(isinstance(schema, dict | bool) for schema in (*named.values(), others or {})):
            raise Unenforceable("a property whose schema is not an object")
        if any(named[name] is False for name in required):
            raise Unenforceable("a required property that is not allowed")
        parameters = [
            Parameter(name, schema, name in undeclared)
            for name, schema in named.items()
            if schema is not False
        ]
        if others is None:
            others = "properties" not in form and not named
        yield Signature(parameters, False if named and strict else others, list(named))


class Copier:
    """Copies parts of schemas with the definitions that they refer to.

    Through `$ref`, a short schema can repeat a large one many times. So all that is written out
    for a request's tools goes through `count`, which limits its size and the time that it takes.
    """

    def __init__(self) -> None:
        self._chars = 0
        self._deadline = time.thread_time() + MAX_COPY_SECONDS

    def standalone(self, schema: Any, root: Schema) -> Schema:
        definitions: Schema = {}
        copy = self.copy(schema, root, definitions)
        if "$schema" in root:
            copy["$schema"] = root["$schema"]
        return copy | {"$defs": definitions} if definitions else copy

    def copy(self, schema: Any, root: Schema, definitions: Schema) -> Schema:
        """References point into `definitions`, which is to be the new root's $defs."""
        names: dict[str, str] = {}
        waiting: list[str] = []

        def moved(pointer: str) -> str:
            if pointer not in names:
                names[pointer] = f"d{len(definitions)}"
                definitions[names[pointer]] = None
                waiting.append(pointer)
            return f"#/$defs/{names[pointer]}"

        def visit(node: Any) -> Any:
            self.count(node)
            if isinstance(node, list):
                return [visit(item) for item in node]
            if not isinstance(node, dict):
                return node
            return {key: entry(key, node[key]) for key in node if key not in _ANNOTATIONS}

        def entry(key: str, value: Any) -> Any:
            self.count(key)
            if key == "$ref" and isinstance(value, str):
                return moved(value)
            if key in _BY_NAME and isinstance(value, dict):
                return {visit(name): visit(inner) for name, inner in value.items()}
            if key in _DATA:
                self.count(json.dumps(value))
                return value
            return visit(value)

        result = visit(schema)
        for pointer in waiting:  # grows as it is walked
            if (target := _follow(pointer, root)) is None:
                raise Unenforceable(f"the $ref {pointer[:100]!r}, which is not within the schema")
            definitions[names[pointer]] = visit(target)
        return result if isinstance(result, dict) else {}

    def count(self, node: Any) -> None:
        self._chars += _CHARS_PER_NODE + (len(node) if isinstance(node, str) else 0)
        if self._chars > MAX_COPIED_CHARS:
            raise Unenforceable(f"schemas that expand to over {MAX_COPIED_CHARS} characters")
        if time.thread_time() > self._deadline:
            raise Unenforceable(f"schemas that take over {MAX_COPY_SECONDS} seconds to expand")
