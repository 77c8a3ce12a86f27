"""The fields that constrain a reply. Each reduces to the fields of `StructuredOutputsParams`."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import asdict

from paceline.exceptions import ValidationError
from paceline.server.errors import ApiError

Schema = dict[str, Any]

_PARAMETER = "structured_outputs"


class Constraint(NamedTuple):
    field: str  # of the request, which errors name
    params: dict[str, Any]
    # The schema, if it describes only the answer and so leaves the model free to call a tool.
    answer: Schema | None = None

    def blamed_for(self, error: ValidationError) -> ValidationError:
        """The engine's error, in the request's own words if it is about this constraint."""
        if error.parameter != _PARAMETER:
            return error
        return ValidationError(str(error).replace(_PARAMETER, self.field, 1), parameter=self.field)


def answer_format(field: str, kind: str, schema: Schema | None) -> Constraint | None:
    """The formats that all three conversation APIs have."""
    if kind == "text":
        return None
    if kind == "json_object":
        return Constraint(field, {"json_object": True}, {"type": "object"})
    if schema is None:
        raise ApiError(400, f"`{field}` of type 'json_schema' needs a `schema`.", field)
    return Constraint(field, {"json": schema}, schema)


def only_one(*candidates: Constraint | None) -> Constraint | None:
    first, second, *_ = (*filter(None, candidates), None, None)
    if first and second:
        message = f"`{first.field}` and `{second.field}` both constrain the reply. Give only one."
        raise ApiError(400, message, second.field)
    return first


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    """Exactly one of the first six."""

    json: Schema | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    disable_fallback: bool | None = None
    whitespace_pattern: str | None = None

    def constraint(self, field: str) -> Constraint:
        return Constraint(field, {k: v for k, v in asdict(self).items() if v is not None})


class JsonSchemaFormat(Struct):
    """The schema is always enforced, whatever `strict` says."""

    schema: Schema | None = None


class ResponseFormat(Struct, omit_defaults=True):
    """A structural tag has `format`, or in the older form `structures` and `triggers`."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchemaFormat | None = None
    format: dict[str, Any] | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None

    def constraint(self, field: str) -> Constraint | None:
        if self.type == "structural_tag":
            return Constraint(field, {"structural_tag": encode(self).decode()})
        return answer_format(
            field, self.type, self.json_schema.schema if self.json_schema else None
        )


class Constrained(Struct, kw_only=True):
    """A request gives at most one constraint."""

    structured_outputs: StructuredOutputs | None = None
    response_format: ResponseFormat | None = None

    def constraint(self) -> Constraint | None:
        given = ((field, getattr(self, field)) for field in Constrained.__struct_fields__)
        return only_one(*(value.constraint(field) for field, value in given if value is not None))
