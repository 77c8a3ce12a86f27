"""One spelling for schemas of every draft.

A normal schema has no annotations and no keyword that says nothing, and each `$ref` in it names
an entry of the root's `$defs`. Nothing is ever fetched.
"""

import math
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from paceline.checks import shown
from paceline.grammar.errors import GrammarError
from paceline.grammar.schema import keywords
from paceline.grammar.schema.formats import FORMAT_PATTERNS
from paceline.grammar.schema.keywords import REF_PREFIX, Schema

_BASE = "https://schema.invalid/root"  # stands for the address of a schema that has none
_DATA_KEYWORDS = ("enum", "const", "default", "examples")
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
# What stands in for a malformed keyword, where leaving it out would make another one stricter.
_WIDEST: dict[str, dict[str, Any]] = {
    "properties": {"patternProperties": {"": True}},
    "patternProperties": {"patternProperties": {"": True}},
}


def normalize(document: Any, is_lenient: bool = False) -> dict[str, Any]:
    """A lenient reading skips each keyword that is malformed, and knows OpenAPI's `nullable`."""
    if not isinstance(document, dict | bool):
        raise GrammarError(f"A JSON schema must be an object, but got {shown(document)}.")
    return _Normalizer(document, is_lenient).run()


class _Normalizer:
    def __init__(self, document: Schema, is_lenient: bool) -> None:
        self._document = document
        self._is_lenient = is_lenient
        draft = str(document.get("$schema")) if isinstance(document, dict) else ""
        self._is_old = any(f"draft-0{number}" in draft for number in "34")
        self._ref_stands_alone = "draft-0" in draft
        self._named: dict[str, Any] = {_BASE: document}  # by address, or address#anchor
        self._bases: dict[int, str] = {}  # the address that each object's $ref is relative to
        self._names: dict[int, str] = {}
        self._pending: list[tuple[str, Any, str]] = []
        self._index(document, _BASE)

    def run(self) -> dict[str, Any]:
        root = self._schema(self._document, "#")
        if root is False:
            raise GrammarError("No value fits the JSON schema.")
        definitions = {}
        while self._pending:
            name, target, path = self._pending.pop()
            definitions[name] = self._schema(target, path)
        return ({} if root is True else root) | ({"$defs": definitions} if definitions else {})

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, list):
            for item in value:
                self._index(item, base)
        elif isinstance(value, dict):
            own = value.get("$id") or (value.get("id") if self._is_old else None)
            if isinstance(own, str) and not (self._ref_stands_alone and "$ref" in value):
                base, anchor = _address(base, own)
                self._named.setdefault(f"{base}#{anchor}" if anchor else base, value)
            if isinstance(anchor := value.get("$anchor", ""), str) and anchor:
                self._named.setdefault(f"{base}#{anchor}", value)
            self._bases[id(value)] = base
            for key, entry in value.items():
                if key not in _DATA_KEYWORDS or "type" not in value:
                    self._index(entry, base)

    def _schema(self, value: Any, path: str) -> Schema:
        if isinstance(value, bool):
            return value
        if not isinstance(value, dict):
            raise GrammarError(
                f"In the JSON schema, {path} must be a schema (an object), but is {shown(value)}."
            )
        given = {"$ref": value["$ref"]} if self._ref_stands_alone and "$ref" in value else value
        schema = {}
        for keyword, entry in _modernized(given, path).items():
            try:
                if keyword in keywords.KEYWORDS:
                    entry = self._entry(keyword, entry, f"{path}/{keyword}")
                    base = self._bases.get(id(value), _BASE)
                    schema[keyword] = self._reference(entry, base) if keyword == "$ref" else entry
            except GrammarError:
                if not self._is_lenient:
                    raise
                schema |= _WIDEST.get(keyword, {})
        schema = _without_idle_keywords(schema)
        is_nullable = self._is_lenient and value.get("nullable") is True
        return {"anyOf": [schema, {"type": "null"}]} if is_nullable else schema

    def _entry(self, keyword: str, value: Any, path: str) -> Any:
        if keyword in keywords.HOLD_ONE:
            return self._schema(value, path)
        if not _is_well_formed(keyword, value):
            raise GrammarError(f"In the JSON schema, {path} cannot be {shown(value)}.")
        if keyword in keywords.HOLD_LIST:
            return [self._schema(item, f"{path}/{index}") for index, item in enumerate(value)]
        if keyword in keywords.HOLD_MAP:
            return {name: self._schema(item, f"{path}/{name}") for name, item in value.items()}
        return int(value) if keyword in keywords.COUNTS else value

    def _reference(self, reference: str, base: str) -> str:
        address, fragment = _address(base, reference)
        is_pointer = not fragment or fragment.startswith("/")
        try:
            target = self._named[address if is_pointer else f"{address}#{fragment}"]
            for step in unquote(fragment).split("/")[1:] if is_pointer else ():
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise GrammarError(
                f"The $ref {reference[:200]!r} names nothing inside the JSON schema, and other "
                "documents are never fetched. Put its target in $defs."
            ) from None
        if id(target) not in self._names:
            self._names[id(target)] = name = f"d{len(self._names)}"
            self._pending.append((name, target, reference))
        return REF_PREFIX + self._names[id(target)]


def _address(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):  # `urljoin` would drop a base such as urn:example
        return base, reference[1:]
    try:
        address, fragment = urldefrag(urljoin(base, reference))
    except ValueError:
        return reference, ""
    return address, fragment


def _modernized(given: dict[str, Any], path: str) -> dict[str, Any]:
    schema = dict(given)
    if isinstance(schema.get("items"), list):
        if prefix := schema.pop("items"):
            schema["prefixItems"] = prefix
        schema["items"] = schema.get("additionalItems", True)
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if schema.get("contentEncoding") in ("base64", "base64url"):
        schema.setdefault("format", schema["contentEncoding"])
    dependencies = schema.get("dependencies", {})
    if not isinstance(dependencies, dict):
        raise GrammarError(f"In the JSON schema, {path}/dependencies must be an object.")
    for name, needs in dependencies.items():
        keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
        newer = schema.get(keyword, {})
        if not isinstance(newer, dict):
            raise GrammarError(f"In the JSON schema, {path}/{keyword} must be an object.")
        if name in newer:  # both hold
            is_names = isinstance(needs, list) and isinstance(newer[name], list)
            needs = needs + newer[name] if is_names else {"allOf": [needs, newer[name]]}
        schema[keyword] = newer | {name: needs}
    return schema


def _is_well_formed(keyword: str, value: Any) -> bool:
    kind = keywords.type_of(value)
    if keyword in keywords.HOLD_LIST:
        return kind == "array" and len(value) > 0
    if keyword in keywords.COUNTS:
        return kind == "integer" and value >= 0
    if keyword in keywords.NUMBERS:
        return kind in ("integer", "number") and (keyword != "multipleOf" or value > 0)
    if keyword == "type":
        names = [value] if kind == "string" else value
        return _are_names(names) and len(names) > 0 and keywords.TYPES.issuperset(names)
    if keyword == "required":
        return _are_names(value)
    if keyword == "dependentRequired":
        return kind == "object" and all(map(_are_names, value.values()))
    expected = dict.fromkeys(keywords.HOLD_MAP, "object") | {
        "enum": "array",
        "uniqueItems": "boolean",
        "pattern": "string",
        "format": "string",
        "$ref": "string",
    }
    return expected.get(keyword, kind) == kind


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _without_idle_keywords(schema: dict[str, Any]) -> dict[str, Any]:
    types = keywords.types_of(schema)
    idle: set[str] = set()
    for kind, names in keywords.BY_TYPE.items():
        if ("integer" if kind == "number" else kind) not in types:
            idle |= names
    if schema.get("format") not in FORMAT_PATTERNS:
        idle.add("format")
    if not schema.get("uniqueItems") or schema.get("maxItems", 2) < 2:
        idle.add("uniqueItems")
    if "if" not in schema or all(schema.get(key, {}) in (True, {}) for key in ("then", "else")):
        idle |= {"if", "then", "else"}
    if schema.get("maxContains", math.inf) >= schema.get("maxItems", math.inf):
        idle.add("maxContains")
    if "contains" not in schema or (schema.get("minContains") == 0 and "maxContains" in idle):
        idle |= {"contains", "minContains", "maxContains"}
    for keyword, plain in _UNEVALUATED.items():
        if schema.get(keyword) in (True, {}) or plain in schema:
            idle.add(keyword)
        elif keyword in schema and keyword not in idle and not schema.keys() & keywords.IN_PLACE:
            schema[plain] = schema.pop(keyword)
    if schema.get("propertyNames") in (True, {}, {"type": "string"}):
        idle.add("propertyNames")
    for keyword in ("minLength", "minItems", "minProperties", "required", *keywords.HOLD_MAP):
        if keyword != "properties" and not schema.get(keyword):
            idle.add(keyword)
    return {keyword: value for keyword, value in schema.items() if keyword not in idle}
