"""Images and video in messages, and chat templates that take a message's content as parts.

While a conversation is checked and fitted, each message is one string, in which a mark stands for
each item. Marks hold a secret of this process. So nothing that a user types, not even the model's
own placeholder, is taken for an item's place.
"""

import re
import secrets
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

from paceline import checks
from paceline.exceptions import ValidationError
from paceline.text.history import Message, Messages, probe_with

_SECRET = secrets.token_hex(16)
MARK = re.compile(rf"<{_SECRET}:(image|video)>")
# It takes with it the line breaks that parts are joined by.
_NUMBERED_MARK = re.compile(rf"\n?<{_SECRET}:(\d{{1,9}})>\n?")
_MEDIA_PARTS = {  # a part's type: its kind
    "image_url": "image",
    "input_image": "image",
    "image_pil": "image",
    "image": "image",
    "video_url": "video",
    "video": "video",
}


class Item(NamedTuple):
    kind: str
    source: Any  # a URL, or in Python the image or the frames


class Marker(NamedTuple):
    """The token that a template writes for an item, and the text that it puts around that."""

    token: str
    around: tuple[str, str]


def mark(kind: str) -> str:
    return f"<{_SECRET}:{kind}>"


def take_media(messages: Any, refusal: Callable[[str], str | None]) -> tuple[Any, list[Item]]:
    """The messages with a numbered mark for each item. `refusal` says why a kind is not read."""
    if not isinstance(messages, list | tuple):
        return messages, []
    items: list[Item] = []

    def marked(where: str, part: Any) -> Any:
        if not isinstance(part, Mapping):
            return part
        name = part.get("type") or next((key for key in _MEDIA_PARTS if key in part), None)
        if not isinstance(name, str) or (kind := _MEDIA_PARTS.get(name)) is None:
            return part
        if reason := refusal(kind):
            problem = f"{where} has a part of type {name!r}, but {reason}"
            raise ValidationError(f"{problem}. Leave it out.", parameter="messages")
        found = (part.get(key) for key in (name, f"{kind}_url", "url"))
        source = next((value for value in found if value is not None), None)
        source = source.get("url") if isinstance(source, Mapping) else source
        if source is None:
            expected = f"like {{'type': '{kind}_url', '{kind}_url': {{'url': ...}}}}"
            raise checks.wrong("messages", expected, part, f"Each {kind} of {where}")
        items.append(Item(kind, source))
        return f"<{_SECRET}:{len(items) - 1}>"

    changed = list(messages)
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            where = f"messages[{index}].content"
            changed[index] = {**message, "content": [marked(where, p) for p in message["content"]]}
    return changed, items


class PartsWriter:
    """Gives one template each message's content in a form that it shows, found by probing."""

    def __init__(self, render: Callable[[Messages], str]) -> None:
        """`render` gives the template's text, or raises ValidationError."""
        self._render = render
        self._shows = cache(self._probe)

    def written(self, messages: Messages) -> Messages:
        """For messages of text alone. Some templates read nothing but parts."""
        if self._shows("user", None) or not self._shows("user", "text"):
            return messages
        return [
            m | {"content": [_text_part(m["content"])]} if isinstance(m["content"], str) else m
            for m in messages
        ]

    def with_media(
        self, messages: Messages, items: list[Item], markers: Mapping[str, Marker]
    ) -> tuple[Messages, list[Item]]:
        """Also the items in the messages' order, which fitting may have changed.

        The template must have been made to write marks. Where it has no place for an item, such as
        in a tool's result, the mark goes in the text.
        """
        numbers = [int(n) for m in messages for n in _NUMBERED_MARK.findall(m["content"] or "")]
        if sorted(numbers) != list(range(len(items))):
            raise ValidationError(
                "The chat template has no place for media beside a tool call. "
                "Put it in a user's message.",
                parameter="messages",
            )

        def written(message: Message) -> Message:
            pieces = _NUMBERED_MARK.split(message["content"] or "")
            if len(pieces) == 1:
                return message
            own = [items[int(number)] for number in pieces[1::2]]
            role = message["role"]
            if role in ("user", "tool") and all(self._shows(role, item.kind) for item in own):
                parts: list[Any] = [piece and _text_part(piece) for piece in pieces]
                parts[1::2] = [{"type": item.kind} for item in own]
                return message | {"content": list(filter(None, parts))}
            pieces[1::2] = [mark(item.kind).join(markers[item.kind].around) for item in own]
            return message | {"content": "".join(pieces)}

        return list(map(written, messages)), [items[number] for number in numbers]

    def _probe(self, role: str, kind: str | None) -> bool:
        """Whether it shows a string (None), a text part, or a text part and one of that kind."""
        media = [] if kind in (None, "text") else [{"type": kind}]
        content = "Probe7" if kind is None else [*media, _text_part("Probe7")]
        messages = probe_with(role, content)
        try:
            text = self._render(self.written(messages) if media else messages)
        except ValidationError:
            return False
        is_printed = "'Probe7'" in text or '"Probe7"' in text  # as Python or JSON writes a list
        return "Probe7" in text and not is_printed and MARK.findall(text) == [kind] * len(media)


def marking(template: str, markers: Mapping[str, Marker]) -> str:
    """A template's source, or the value of one of its variables, with marks for its markers."""
    for kind, marker in markers.items():
        template = template.replace(marker.token, mark(kind))
    return template


def check_marks(text: str, items: list[Item]) -> None:
    """A template may drop a message, or write one twice."""
    written, given = Counter(MARK.findall(text)), Counter(item.kind for item in items)
    for kind in written | given:
        if written[kind] != given[kind]:
            raise ValidationError(
                f"The messages have {given[kind]} of type {kind}, but the chat template shows "
                f"{written[kind]}. Put each in a user's message.",
                parameter="messages",
            )


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
