"""Regexes as the optional backends need them."""

import re

from paceline.grammar.errors import GrammarError, Unsupported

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
