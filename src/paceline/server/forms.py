"""From a multipart/form-data body to the fields that a JSON body would have."""

from typing import Any

from paceline.checks import shown
from paceline.exceptions import install_command
from paceline.server import limits
from paceline.server.errors import ApiError, SchemaError

MEDIA_TYPE = "multipart/form-data"


class Upload:
    """A part that came as a file."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.data = name, data


def decode_form(data: bytes | bytearray, content_type: str) -> dict[str, Any]:
    """Values are text or an `Upload`. A name that ends in [] has a list, without that ending."""
    try:  # FastAPI's python-multipart has a module of the same name, without this parser
        from multipart import (
            MultipartError,
            MultipartSegment,
            PushMultipartParser,
            parse_options_header,
        )
    except ImportError:
        message = f"To read uploads, the server needs {install_command('audio')}."
        raise ApiError(400, message) from None

    kind, options = parse_options_header(content_type)
    if kind != MEDIA_TYPE:
        raise SchemaError(f"The request must be {MEDIA_TYPE}, but is {shown(kind)}.")
    parts: list[tuple[MultipartSegment, list[bytes]]] = []
    try:
        boundary, most = options.get("boundary", ""), limits.MAX_FORM_FIELDS
        with PushMultipartParser(boundary, max_segment_count=most) as parser:
            for event in parser.parse(bytes(data)):
                if isinstance(event, MultipartSegment):
                    parts.append((event, []))
                elif event:
                    parts[-1][1].append(event)
    except MultipartError as error:
        raise SchemaError(f"The request is not a valid form: {error}.") from None
    fields: dict[str, Any] = {}
    for part, chunks in parts:
        name = (written := part.name or "").removesuffix("[]")
        value = _value(name, part.filename, b"".join(chunks))
        if name != written and isinstance(fields.setdefault(name, []), list):
            fields[name].append(value)
        elif name in fields:
            raise ApiError(400, f"The form has {shown(name)} more than once.", name)
        else:
            fields[name] = value
    return {name: value for name, value in fields.items() if value != ""}


def _value(name: str, filename: str | None, content: bytes) -> str | Upload:
    if filename is not None:
        return Upload(filename, content)
    try:
        return content.decode()
    except UnicodeDecodeError:
        message = f"The field {shown(name)} is neither UTF-8 nor a file with a name."
        raise SchemaError(message, name) from None
