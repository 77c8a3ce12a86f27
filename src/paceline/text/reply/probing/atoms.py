"""Comparing texts by tags, words and single characters, so that no tag is cut in two."""

import re
from itertools import takewhile

from paceline.text.reply.markup.layout import TAG
from paceline.text.reply.reasoning import ReasoningMarkers

_ATOM = re.compile(rf"{TAG.pattern}|\w+|\s+|.")


def atoms(text: str) -> list[str]:
    return _ATOM.findall(text)


def squeezed(text: str) -> str:
    return "".join(text.split())


def common_start(one: str, other: str) -> str:
    return "".join(_same(atoms(one), atoms(other)))


def common_end(one: str, other: str) -> str:
    return "".join(reversed(_same(atoms(one)[::-1], atoms(other)[::-1])))


def _same(one: list[str], other: list[str]) -> list[str]:
    pairs = zip(one, other, strict=False)
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def beyond(prompt: str, text: str, markers: ReasoningMarkers | None = None) -> tuple[str, bool]:
    """What a model writes of the text after the prompt, and whether all of the prompt was there.

    A template may write empty reasoning in either and not in the other, so that is left out.
    """
    if markers is not None:
        either = "|".join(re.escape(marker.strip()) for marker in markers[:2])
        prompt, text = re.sub(either, "", prompt), re.sub(either, "", text)
    wanted = [atom for atom in atoms(prompt) if not atom.isspace()]
    found = [atom for atom in _ATOM.finditer(text) if not atom[0].isspace()]
    count = len(_same(wanted, [atom[0] for atom in found]))
    is_whole = count == len(wanted)
    if not is_whole and TAG.fullmatch(wanted[-1]):  # the prompt may have a turn of its own first
        near = [atom[0] for atom in found[count : count + 2]]
        count += near.index(wanted[-1]) + 1 if wanted[-1] in near else 0
    return text[found[count - 1].end() if count else 0 :], is_whole
