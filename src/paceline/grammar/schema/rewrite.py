"""From a user's schema to one that a backend enforces in full, or to a refusal."""

from collections.abc import Iterator
from typing import Any

from paceline.grammar.errors import Unsupported
from paceline.grammar.schema.closing import close_objects
from paceline.grammar.schema.keywords import Rules, walk
from paceline.grammar.schema.logic import remove_logic
from paceline.grammar.schema.normal import normalize
from paceline.grammar.schema.recursion import remove_endless
from paceline.grammar.schema.simple import simplify

_OVERLAPPING_ONE_OF = (
    "The JSON schema has a oneOf whose branches may overlap, which a grammar cannot enforce. "
    "Use anyOf, or give each branch its own type or its own value of a required property."
)


def prepare(document: Any, rules: Rules, closed_objects: bool) -> dict[str, Any]:
    """Every value that fits the result fits `document`."""
    root = normalize(document)
    definitions = root.get("$defs", {})
    for schema in list(walk(root)):
        remove_logic(schema, definitions)
    if closed_objects:  # only now: it would make overlapping branches look disjoint
        close_objects(root)
    remove_endless(root)
    for schema in walk(root):
        if feature := _lacking(schema, rules, root.get("$defs", {})):
            raise Unsupported(
                f"The JSON schema uses {feature}, which the {rules.backend} backend cannot "
                "enforce. Remove that from the schema, and check it in the reply."
            )
    return root


def _lacking(schema: dict[str, Any], rules: Rules, definitions: dict[str, Any]) -> str | None:
    if "oneOf" in schema:
        raise Unsupported(_OVERLAPPING_ONE_OF)
    obstacle = simplify(schema, definitions) if rules.needs_simple else None
    lacking = [keyword for keyword in schema if keyword not in (*rules.keywords, "$defs")]
    if "format" in schema and schema["format"] not in rules.formats:
        lacking = [name for name in lacking if name != "format"]
        lacking.append(f"the format {schema['format']!r}")
    for keyword in "const", "enum":
        if not all(map(rules.keeps_integer, _integers(schema.get(keyword)))):
            lacking.append("an integer of too many digits in const or enum")
    return " and ".join(lacking) or obstacle or rules.adapt(schema)


def _integers(value: Any) -> Iterator[int]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _integers(inner)
    elif isinstance(value, int):
        yield value
