"""Chat templates: Jinja in a sandbox, with the settings and helpers that transformers gives it."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paceline.exceptions import ValidationError

MAX_RENDERED_CHARS = 2**26
MAX_RENDER_SECONDS = 10  # of processor time; nothing outside a thread can stop it
_MAX_INTEGER_BITS = 4096
_CONTINUE_MARK = "PACELINE_CONTINUES_HERE "  # the space shows whether the template trims

_deadline: ContextVar[float] = ContextVar("deadline")  # of the rendering, by `time.thread_time`
_seconds_left: ContextVar[float | None] = ContextVar("seconds_left", default=None)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """A limit for all the renderings within, together. Once it is spent, each fails at once."""
    token = _seconds_left.set(seconds)
    try:
        yield
    finally:
        _seconds_left.reset(token)


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only renders them."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if _is_huge(operator, left, right) or (operator == "*" and _is_huge("*", right, left)):
            raise SecurityError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        return super().call(context, function, *args, **kwargs)


def _check_time() -> None:
    """A template repeats work only by loops and by calls, so both come here."""
    if time.thread_time() > _deadline.get():
        raise SecurityError(f"it took more than {MAX_RENDER_SECONDS} seconds")


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _is_huge(operator: str, left: Any, right: Any) -> bool:
    if not isinstance(right, int):
        return False
    if isinstance(left, int):
        bits = left.bit_length()
        return (bits * right if operator == "**" else bits + right.bit_length()) > _MAX_INTEGER_BITS
    return isinstance(left, Sized) and len(left) * right > MAX_RENDERED_CHARS


def _raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this leaves HTML characters and the order of keys alone."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _compile(source: str) -> jinja2.Template:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.filters["_timed"] = _timed
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    try:
        tree = sandbox.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "_timed", [], [], None, None, lineno=loop.lineno)
        return sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
    except Exception as error:  # Python's compiler has limits too, with errors of its own
        line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise ValidationError(
            f"The chat template is not valid Jinja{line}: {_cause(error)}",
            parameter="chat_template",
        ) from None


def _cause(error: Exception) -> str:
    return (str(error) or type(error).__name__)[:500].encode(errors="replace").decode()


class ChatRenderer:
    """Renders conversations, keeping the last few templates compiled."""

    def __init__(self) -> None:
        self.compile: Callable[[str], jinja2.Template] = lru_cache(maxsize=8)(_compile)

    def render(
        self,
        source: str,
        messages: list[dict[str, Any]],
        variables: dict[str, Any],
        continue_final_message: bool,
    ) -> str:
        template = self.compile(source)
        if not continue_final_message:
            return _run(template, variables | {"messages": messages})
        marked = [*messages[:-1], _with_mark(messages[-1])]
        text = _run(template, variables | {"messages": marked})
        before, mark, after = text.rpartition(_CONTINUE_MARK.rstrip())
        if not mark:
            raise _cannot_continue("the chat template drops the last message's text")
        return before if after.startswith(" ") else before.rstrip()


def _run(template: jinja2.Template, variables: dict[str, Any]) -> str:
    parts, length = [], 0
    left = _seconds_left.get()
    _deadline.set(time.thread_time() + (MAX_RENDER_SECONDS if left is None else left))
    try:
        _check_time()
        for part in template.generate(variables):
            parts.append(part)
            length += len(part)
            if length > MAX_RENDERED_CHARS:
                raise SecurityError(f"it wrote more than {MAX_RENDERED_CHARS} characters")
    except Exception as error:  # a template can fail in any way that Python can
        raise ValidationError(
            f"The chat template failed on these messages: {_cause(error)}", parameter="messages"
        ) from None
    finally:
        if left is not None:
            _seconds_left.set(_deadline.get() - time.thread_time())
    return "".join(parts)


def _with_mark(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    if isinstance(content, str):
        return message | {"content": content + _CONTINUE_MARK}
    if isinstance(content, list) and content and "text" in content[-1]:
        last = content[-1] | {"text": content[-1]["text"] + _CONTINUE_MARK}
        return message | {"content": [*content[:-1], last]}
    raise _cannot_continue("the last message has no text")


def _cannot_continue(cause: str) -> ValidationError:
    return ValidationError(
        f"continue_final_message is set, but {cause}. Leave it out.",
        parameter="continue_final_message",
    )
