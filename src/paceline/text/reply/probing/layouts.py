"""Deriving a layout from sample calls: what is not a known word in them is markup."""

import json
import re
from dataclasses import replace
from typing import Any, NamedTuple

from paceline.text.reply import literals
from paceline.text.reply.cursor import Cursor, Malformed
from paceline.text.reply.literals import JSON, PYTHON, Dialect
from paceline.text.reply.markup.layout import KEY, TAG, CallObject, Layout, Parameters, Part, Slot
from paceline.text.reply.probing.atoms import atoms, beyond, common_end, common_start, squeezed
from paceline.text.reply.probing.authors import (
    ANSWER,
    IDS,
    KEYS,
    NAMES,
    NUMBER,
    OTHERS,
    TEXTS,
    VALUES,
    Author,
    Call,
)
from paceline.text.reply.reasoning import ReasoningStyle

_MAX_SAMPLE_CHARS = 4096
_OBJECT = "\ue003"  # stands for a `CallObject`, as each slot's value stands for it
_SLOT = re.compile("([\ue000-\ue003])")
# A value of each type, and where it starts in any spelling.
_TYPED: dict[str, tuple[Any, str]] = {
    "integer": (NUMBER, str(NUMBER)),
    "number": (NUMBER + 0.5, str(NUMBER)),
    "boolean": (True, "(?i:true)(?![\"'])"),
    "null": (None, "(?:null|None)(?![\"'])"),
    "array": ([NUMBER], rf"\[\s*{NUMBER}"),
    "object": ({KEYS[1]: NUMBER}, rf"\{{\W*{KEYS[1]}"),
}


class Samples:
    """An author's calls, as the text that the model itself writes."""

    def __init__(self, author: Author, style: ReasoningStyle) -> None:
        self.author, self.style = author, style
        self._closing = author.plain.partition(ANSWER)[2]

    def write(self, *calls: Call) -> str:
        return self.write_with_stop(*calls)[0]

    def write_with_stop(self, *calls: Call) -> tuple[str, bool]:
        """With whether the text may end with a token that ends the turn only after calls."""
        markers, framing = self.style
        text = self.author.write(calls=calls)[:_MAX_SAMPLE_CHARS]
        words = [word for word in (*IDS, *_words(calls)) if word in text]
        if not words:
            return "", False
        first = min(map(text.find, words))
        last = max(text.rfind(word) + len(word) for word in words)
        head = beyond(self.author.prompt, text[:first], markers)[0]
        if framing.starts and framing.ends:  # an answer with no text
            empty = rf"{re.escape(framing.starts[0].strip())}\s*{re.escape(framing.ends[0])}"
            head = re.sub(empty, "", head)
        body, tail = head + text[first:last], text[last:]
        if closers := [tag for tag in TAG.findall(self._closing) if tag in tail]:
            return body + tail[: min(map(tail.find, closers))], False
        shared = common_end(tail.rstrip(), self._closing.rstrip())
        if shared and squeezed(shared) == squeezed(self._closing):
            return body + tail.rstrip().removesuffix(shared), False
        return body + tail, bool(self._closing.strip())


def _words(calls: tuple[Call, ...]) -> list[str]:
    """Text of the calls that is not markup, and that no template has."""
    texts = [text for name, arguments in calls for text in (name, *arguments.values())]
    return [text for text in texts if isinstance(text, str) and len(text) >= len(VALUES[0])]


class _Arguments(NamedTuple):
    """A call's arguments within a text, and how they are written."""

    start: int
    end: int
    keys: CallObject | None = None  # if so, the span is the whole call's
    parameters: Parameters | None = None
    dialect: Dialect = JSON


def derive_layout(samples: Samples) -> Layout | None:
    """It is only a guess until it has read calls back."""
    one, has_stop = samples.write_with_stop((NAMES[0], TEXTS))
    two, two_have_stop = samples.write_with_stop(*((name, TEXTS) for name in NAMES))
    count = 2 if NAMES[1] in two and two.count(VALUES[1]) == 2 else 1
    text, has_stop = (two, two_have_stop) if count == 2 else (one, has_stop)
    arguments = None
    for name, call_id in zip(NAMES[:count], IDS, strict=False):
        if (arguments := _find_arguments(text, name, samples)) is None:
            return None
        slot = _OBJECT if arguments.keys else Slot.ARGUMENTS.value
        text = text[: arguments.start] + slot + text[arguments.end :]
        text = text.replace(name, Slot.NAME.value).replace(call_id, Slot.ID.value)
    layout = arguments and _arranged(text, count, has_stop, arguments, samples.author.plain)
    if layout is None:
        return None
    omits_end = layout.between is not None and squeezed(layout.end) not in squeezed(one)
    return replace(layout, may_omit_end=omits_end)


def _arranged(
    text: str, count: int, has_stop: bool, arguments: _Arguments, plain: str
) -> Layout | None:
    """From one or two calls with slots in place of their words. `plain` is a turn with none."""
    runs = _SLOT.split(_with_counts_as_slots(text) if count == 2 else text)
    half = len(runs) // 2 if count == 2 else len(runs) - 1
    before, inner, after = runs[0].lstrip(), "".join(runs[1:half]), runs[-1].rstrip()
    middle = runs[half] if count == 2 else ""
    if count == 2 and squeezed(inner) != squeezed("".join(runs[half + 1 : -1])):
        return None
    stop = "".join(atoms(after)[-1:]) if has_stop else ""
    if not TAG.fullmatch(stop) or stop in middle:
        stop = ""
    after = after.removesuffix(stop).rstrip()
    opener = _opener(before, inner, plain)
    begin, between = before.removeprefix(opener), None
    is_in_array = before.rstrip().endswith("[") and after.lstrip().startswith("]")
    if count == 1 and is_in_array:
        between = ","
    elif count == 1 or squeezed(middle) == squeezed(after + before):
        inner, begin = begin + inner, ""
        if arguments.parameters is not None and not TAG.match(after.lstrip()):
            closer = "".join(atoms(after.lstrip())[:1])
            inner, after = inner + closer, after.lstrip().removeprefix(closer)
    else:
        closing = common_start(middle.lstrip(), after.lstrip())
        middle, after = (part.lstrip().removeprefix(closing) for part in (middle, after))
        opening = common_end(begin, middle)
        begin, between = begin.removesuffix(opening), middle.removesuffix(opening).strip()
        inner = opening + inner + closing
    call = _parts(inner, arguments.keys)
    named = [part for part in call if part is Slot.NAME or part is Slot.ARGUMENTS]
    if not arguments.keys and named[:1] != [Slot.NAME]:
        return None
    if not opener and not (call[0] is Slot.NAME or isinstance(call[0], CallObject)):
        return None
    form = {"parameters": arguments.parameters, "dialect": arguments.dialect}
    return Layout(opener, call, after.strip(), begin.strip(), between, stop=stop, **form)  # type: ignore[arg-type]


def _opener(before: str, inner: str, plain: str) -> str:
    """The first tag, if the text begins with one that only calls have. Otherwise all of it."""
    if (tag := TAG.match(before)) and tag[0] not in plain:
        return tag[0]
    return before.rstrip() if inner.startswith(_OBJECT) else before


def _with_counts_as_slots(text: str) -> str:
    """A number that differs between two calls counts them."""
    parts = atoms(text)
    places = [index for index, part in enumerate(parts) if part.isdecimal()]
    half = len(places) // 2
    for one, other in zip(places[:half], places[half:], strict=False):
        if parts[one] != parts[other]:
            parts[one] = parts[other] = Slot.ID.value
    return "".join(parts)


def _parts(text: str, keys: CallObject | None) -> tuple[Part, ...]:
    def part(run: str) -> Part:
        if run == _OBJECT and keys:
            return keys
        return Slot(run) if _SLOT.fullmatch(run) else run

    runs = list(filter(None, _SLOT.split(text)))
    while runs[0].isspace():
        del runs[0]
    return tuple(map(part, runs))


def _find_arguments(text: str, name: str, samples: Samples) -> _Arguments | None:
    """Those of the first call in the text that still has its own."""
    first_key = text.find(KEYS[0])
    braces = [at for at in range(first_key - 1, -1, -1) if text[at] == "{"][:4]
    dialect = _dialect(text)
    for start in braces:
        value, end = _literal_at(text, start, JSON)
        if keys := _call_keys(value, name):
            return _Arguments(start, end, keys, None, PYTHON if dialect.is_python else JSON)
    for start in braces[:1]:
        value, end = _literal_at(text, start, dialect)
        if value == TEXTS:
            return _Arguments(start, end, dialect=dialect)
    return _find_parameters(text, name, samples)


def _dialect(text: str) -> Dialect:
    found = re.search(rf"{KEYS[0]}([^:\n]*):\s*(\S*?){VALUES[0]}", text)
    key_closer, quote = found.groups() if found else ('"', '"')
    is_usual = quote in ('"', "'", '\\"')
    return Dialect("" if is_usual else quote, not key_closer.strip(), quote == "'")


def _literal_at(text: str, start: int, dialect: Dialect) -> tuple[Any, int]:
    cursor = Cursor()
    cursor.extend(text[start:])
    cursor.end()
    parts: list[str] = []
    try:
        next(literals.read_object(cursor, parts.append, dialect), None)
    except Malformed:
        return None, start
    return json.loads("".join(parts)), start + len(cursor.settle())


def _call_keys(value: Any, name: str) -> CallObject | None:
    if not isinstance(value, dict) or not all(re.fullmatch(r"\w+", key, re.A) for key in value):
        return None
    names = [key for key in value if value[key] == name]
    holders = [key for key in value if value[key] in (TEXTS, json.dumps(TEXTS))]
    if not names or not holders:
        return None
    return CallObject(names[0], holders[0], tuple(k for k in value if k not in names + holders))


def _find_parameters(text: str, name: str, samples: Samples) -> _Arguments | None:
    words = f"{name}(?>((?:(?!{name}).)*?){KEYS[0]})(?>(.*?){VALUES[0]})(?>(.*?){KEYS[1]})"
    words += f".*?{VALUES[1]}"
    if (found := re.search(words, text, re.S)) is None:
        return None
    head, between, middle = found.groups()
    middle = middle.replace(KEYS[0], KEY)
    tail = text[found.end() :].replace(KEYS[1], KEY, 1)
    before = common_end(head, middle).lstrip(">").lstrip()
    middle = middle.removesuffix(before)
    after = common_start(middle, tail).rstrip()
    separator = middle.removeprefix(after).strip()
    start = found.end(1) - len(before)
    end = found.end() + len(after.replace(KEY, KEYS[1]))

    for_number = _leading_to(samples, "integer")
    quote = between.removeprefix(for_number) if for_number and between != for_number else ""
    if quote and between.startswith(for_number) and after.startswith(quote):
        closer = after.removeprefix(quote).strip()
        parameters = Parameters(before, for_number.strip(), closer, separator, is_bare=False)
        dialect = PYTHON if quote in ('"', "'") else Dialect(quote, bare_keys=True)
        return _Arguments(start, end, None, parameters, dialect)
    if not after.strip() or not between.strip():
        return None
    padding = between[len(between.rstrip()) :], after[: -len(after.lstrip())]
    parameters = Parameters(before, between.strip(), after.strip(), separator, padding=padding)
    if for_number and between != for_number:
        labels = ((kind, _leading_to(samples, kind) or for_number) for kind in _TYPED)
        parameters = replace(parameters, labels=tuple((k, text.strip()) for k, text in labels))
    nested = samples.write((NAMES[0], OTHERS))
    opened, leads = re.escape(before), re.escape(between.strip())
    item = re.search(rf"pq_e{leads}\s*{opened}(\w+){leads}\s*{VALUES[0]}", nested)
    dialect = PYTHON if f"'{VALUES[0]}'" in nested else JSON
    return _Arguments(start, end, None, replace(parameters, item=item[1] if item else ""), dialect)


def _leading_to(samples: Samples, kind: str) -> str:
    """What stands between a key and a value of this type."""
    value, start = _TYPED[kind]
    text = samples.write((NAMES[0], {KEYS[0]: value}))
    found = re.search(f"{KEYS[0]}(.*?){start}", text, re.S)
    return found[1] if found else ""
