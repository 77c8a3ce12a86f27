"""The OpenAPI document, made from the types that parse requests and encode replies."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from paceline.server import forms
from paceline.server.route import Route
from paceline.server.transport import Unauthorized
from paceline.version import __version__

_JSON = "application/json"
_DESCRIPTION = "In a request's body, a field that is null counts as omitted."
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def describe(routes: Sequence[Route], *, root_path: str, needs_key: bool) -> dict[str, Any]:
    types: list[type] = [Unauthorized]
    for route in routes:
        shapes = (route.request, route.response, route.errors.schema)
        types += [shape for shape in shapes if isinstance(shape, type)]
    refs, schemas = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    content = {shape: {_JSON: {"schema": ref}} for shape, ref in zip(types, refs, strict=True)}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operation = _operation(route, content)
        if needs_key and not route.public:
            operation["security"] = [{name: []} for name in _KEY_SCHEMES]
            refusal = {"description": "No valid API key.", "content": content[Unauthorized]}
            operation["responses"]["401"] = refusal
        paths.setdefault(route.path.replace(":name}", "}"), {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "paceline", "version": __version__, "description": _DESCRIPTION},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _KEY_SCHEMES},
    }


def _operation(route: Route, content: dict[type, dict[str, Any]]) -> dict[str, Any]:
    success: dict[str, Any] = {}
    if isinstance(route.response, str):
        success[route.response] = {}
    elif route.response is not None:
        success.update(content[route.response])

    failures = {"413": "The body is too large.", "500": "The request failed in the server."}
    failures["408"] = "The body stopped coming."
    failures["503"] = "The queue is full, or the engine has stopped. See Retry-After."
    operation: dict[str, Any] = {"summary": route.summary}
    if names := re.findall(r"{(\w+)", route.path):
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in names
        ]
    if route.request is not None:
        body = {forms.MEDIA_TYPE if route.takes_form else _JSON: content[route.request][_JSON]}
        operation["requestBody"] = {"required": True, "content": body}
        if "stream" in route.request.__struct_fields__:
            success["text/event-stream"] = {}
    if names or route.request is not None:
        failures |= {"400": "The request is invalid.", "404": "No such model or response."}
    if route.refusals:
        refused = ", ".join(f"`{name}`" for name in route.refusals)
        operation["description"] = f"Not supported, and refused with 400: {refused}."
        if unused := ", ".join(f"`{name}`" for name in route.preferences):
            operation["description"] += f" Accepted, with no effect: {unused}."

    operation["responses"] = {"200": {"description": "Success.", "content": success}} | {
        status: {"description": meaning, "content": content[route.errors.schema]}
        for status, meaning in sorted(failures.items())
    }
    return operation
