"""From a user's schema to one that a backend enforces in full, or to a refusal."""

from typing import Any

from paceline.grammar.errors import Unsupported
from paceline.grammar.schema.keywords import Rules, walk
from paceline.grammar.schema.normal import normalize


def prepare(document: Any, rules: Rules, closed_objects: bool) -> dict[str, Any]:
    """Every value that fits the result fits `document`."""
    root = normalize(document)
    for schema in walk(root):
        if closed_objects and schema.keys() & {"properties", "patternProperties"}:
            schema.setdefault("additionalProperties", False)
        _check(schema, rules)
    return root


def _check(schema: dict[str, Any], rules: Rules) -> None:
    lacking = [keyword for keyword in schema if keyword not in (*rules.keywords, "$defs")]
    if "format" in schema and schema["format"] not in rules.formats:
        lacking.append(f"the format {schema['format']!r}")
    if feature := " and ".join(lacking) or rules.objection(schema):
        raise Unsupported(
            f"The JSON schema uses {feature}, which the {rules.backend} backend cannot enforce. "
            "Remove that from the schema, and check it in the reply."
        )
