"""Regexes as the optional backends need them."""

import re
from typing import Any

from paceline.grammar.errors import GrammarError, Unsupported
from paceline.grammar.schema.formats import FORMAT_PATTERNS

_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.S)
_ASCII_CLASSES = {r"\d": "0-9", r"\w": "0-9A-Za-z_"}
_UNSUPPORTED = {
    r"\(\?<?[=!]": "look-around",
    r"\\[1-9k]": "a back-reference",
    r"\\[bB]": "a word boundary",
    r"[$^]|\\[AZz]": "an anchor in its middle",
}


def plain_regex(pattern: str, backend: str) -> str:
    """Without outer anchors, and with ASCII for \\d and \\w, as the guidance backend reads them."""
    parts = _PART.findall(pattern)
    parts = parts[1:] if parts[:1] == ["^"] else parts
    parts = parts[:-1] if parts[-1:] == ["$"] else parts
    for shape, name in _UNSUPPORTED.items():
        if any(re.fullmatch(shape, part) for part in parts):
            raise Unsupported(
                f"A regex uses {name}, which the {backend} backend cannot enforce. Remove it."
            )
    if parts.count("(") != parts.count(")") or "[" in parts:
        raise GrammarError("A regex has a bracket or parenthesis with no partner. Correct it.")
    return "".join(map(_in_ascii, parts))


def _in_ascii(part: str) -> str:
    if part.startswith("["):
        return re.sub(r"\\.", lambda escape: _ASCII_CLASSES.get(escape[0], escape[0]), part)
    return f"[{_ASCII_CLASSES[part]}]" if part in _ASCII_CLASSES else part


def escaped(text: str) -> str:
    """Unlike `re.escape`, it writes only escapes that every library knows."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def needs_escape(text: str) -> bool:
    return re.search(r'["\\\x00-\x1f]', text) is not None


def adapt_pasted_pattern(part: dict[str, Any], backend: str) -> str | None:
    """For a backend that pastes a string's pattern or format between quotes, and nothing more."""
    shaping = sorted(part.keys() & {"pattern", "format"})
    if shaping and (others := part.keys() & {"format", "minLength", "maxLength"} - {shaping[-1]}):
        return f"{shaping[-1]} beside {min(others)}"
    if part.get("format") in FORMAT_PATTERNS:
        part["pattern"] = FORMAT_PATTERNS[part.pop("format")]
    elif "pattern" in part:
        part["pattern"] = f"({plain_regex(part['pattern'], backend)})"
        if _can_break_json(part["pattern"]):
            return "a pattern that can match a quote, a backslash or a control character"
    return None


def _can_break_json(pattern: str) -> bool:
    hazards = '"\\' + "".join(map(chr, range(32)))
    atoms = (p for p in _PART.findall(pattern) if len(p) > 1 or p == "." or p in hazards)
    try:
        return any(re.search(atom, hazards) for atom in atoms if not atom.startswith("("))
    except re.error:
        return True
