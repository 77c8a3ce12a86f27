"""Failures as the client sees them."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from msgspec import Struct

from paceline.exceptions import (
    EngineAsleepError,
    EngineDeadError,
    EnginePausedError,
    ValidationError,
    WeightsMissingError,
    WeightUpdateError,
)
from paceline.server.sse import DONE, data_event

logger = logging.getLogger(__name__)

_MAX_MESSAGE_CHARS = 2000  # messages can quote the request
_OPENAI_TYPES = {
    400: "BadRequestError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    408: "RequestTimeoutError",
    409: "ConflictError",
    413: "RequestTooLargeError",
    503: "ServiceUnavailableError",
}


class ApiError(Exception):
    """A failure with its HTTP status. `param` names the request's field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message[:_MAX_MESSAGE_CHARS].encode(errors="replace").decode()
        self.param = param
        self.kind = _OPENAI_TYPES.get(status, "InternalServerError")

    def bare(self) -> Self:
        """To be kept after it was caught: its traceback would hold on to the whole request."""
        self.__traceback__ = self.__context__ = self.__cause__ = None
        return self


class SchemaError(ApiError):
    """The body is not JSON of the route's shape."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(400, message, param)
        self.kind = "Bad Request"


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        return ApiError(400, str(error), error.parameter)
    if isinstance(error, WeightUpdateError):
        return ApiError(409, str(error))
    if isinstance(
        error, EngineDeadError | EngineAsleepError | EnginePausedError | WeightsMissingError
    ):
        return ApiError(503, str(error))
    logger.error("A request failed unexpectedly.", exc_info=error)
    return ApiError(500, f"Internal error ({type(error).__name__}). The server's log has more.")


@dataclass(frozen=True)
class ErrorStyle:
    """How an API family words a failure: as a body, and as the last event of a stream."""

    schema: type[Struct]
    body: Callable[[ApiError], Struct]
    event: Callable[[Struct], bytes]


class ErrorInfo(Struct):
    message: str
    type: str
    param: str | None
    code: int


class ErrorResponse(Struct):
    error: ErrorInfo


def openai_error(error: ApiError) -> ErrorResponse:
    return ErrorResponse(ErrorInfo(error.message, error.kind, error.param, error.status))


OPENAI_ERRORS = ErrorStyle(ErrorResponse, openai_error, lambda body: data_event(body) + DONE)
