"""`StructuredOutputsParams`: the shape that a request's output must have."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from paceline import checks
from paceline.exceptions import ValidationError

FIELD = "structured_outputs"
FORMS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
MAX_CHOICES = 10_000

# Whitespace characters, with nothing but classes, groups and repetition around them.
_WHITESPACE_REGEX = re.compile(
    r"(?:[ \t\r\n()|*+?]|\(\?:|\\[trn]|\\x(?:20|0[9aAdD])|\{\d*,?\d*\}"
    r"|\[(?:[ \t\r\n]|\\[trn]|\\x(?:20|0[9aAdD]))+\]){0,100}"
)


@dataclass(slots=True)
class StructuredOutputsParams:
    """Set exactly one of the first six fields. docs/structured-output.md explains each."""

    json: Any = None  # a schema: a dict, its JSON text or a Pydantic class
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | dict[str, Any] | None = None

    disable_any_whitespace: bool = False
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    disable_fallback: bool = False

    def __post_init__(self) -> None:
        for name in "disable_any_whitespace", "disable_additional_properties", "disable_fallback":
            self._expect(name, bool, "true or false")
        self._expect("json_object", bool, "true")
        self._expect("structural_tag", (str, dict), "a dict, or its JSON text")
        for name in "regex", "grammar", "whitespace_pattern":
            self._expect(name, str, "a string")
        if not hasattr(self.json, "model_json_schema"):
            self._expect("json", (str, dict), "a schema: a dict, JSON text or a Pydantic class")
        if self.choice is not None:
            self.choice = _choices(self.choice)
        pattern = self.whitespace_pattern
        if pattern is not None and not _WHITESPACE_REGEX.fullmatch(pattern):
            expected = r"a short regex of spaces, \t, \r and \n only, such as '[ \n]{0,4}'"
            raise checks.wrong(FIELD, expected, pattern, f"{FIELD}.whitespace_pattern")
        if len(forms := self._forms()) != 1:
            raise ValidationError(
                f"{FIELD} must set exactly one of {', '.join(FORMS)}, "
                f"but sets {' and '.join(forms) or 'none'}.",
                parameter=FIELD,
            )

    @property
    def form(self) -> str:
        """The name of the field that holds the constraint."""
        return self._forms()[0]

    @classmethod
    def read(cls, given: Any) -> Self:
        """A checked copy of these params, or of a dict of their fields."""
        names = [field.name for field in dataclasses.fields(cls)]
        if isinstance(given, StructuredOutputsParams):
            return cls(**{name: getattr(given, name) for name in names})
        if not isinstance(given, Mapping):
            raise checks.wrong(FIELD, "a StructuredOutputsParams, or a dict of its fields", given)
        for key in given:
            if key not in names:
                raise checks.wrong(FIELD, f"one of {', '.join(names)}", key, f"Each key of {FIELD}")
        return cls(**{key: value for key, value in given.items() if value is not None})

    def _forms(self) -> list[str]:
        values = {name: getattr(self, name) for name in FORMS}
        return [name for name, value in values.items() if value is not None and value is not False]

    def _expect(self, name: str, kind: type | tuple[type, ...], expected: str) -> None:
        value = getattr(self, name)
        if value is not None and not isinstance(value, kind):
            raise checks.wrong(FIELD, expected, value, f"{FIELD}.{name}")


def _choices(given: Any) -> list[str]:
    is_list = isinstance(given, list | tuple) and 0 < len(given) <= MAX_CHOICES
    if not is_list or not all(isinstance(choice, str) for choice in given):
        expected = f"a list of 1 to {MAX_CHOICES} strings"
        raise checks.wrong(FIELD, expected, given, f"{FIELD}.choice")
    return list(given)
