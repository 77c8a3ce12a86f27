"""A template's own variables for thinking, found by seeing which of them change its prompt."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from paceline.text.reply.probing.authors import QUESTION, Render
from paceline.text.reply.reasoning import ReasoningState

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_MAX_NAMES = 24
_WORD = re.compile(r"(?<![\w.<|/])[a-z_]+\b")  # one that could name a variable
_IS_ABOUT_THINKING = re.compile("think|reason")
_IS_EFFORT = re.compile("effort|strength|level")
_IS_NEGATED = re.compile("skip|disable|^non?_")
_ON_WORDS = ("enabled", "thinking", "think", "on")
_OFF_WORDS = ("disabled", "chat", "no_think", "non-thinking", "off")
_RANKS = {ReasoningState.CLOSED: 0, ReasoningState.MAY_OPEN: 1}

Variables = dict[str, Any]


@dataclass(frozen=True)
class Thinking:
    """With nothing found, the variables are those that most templates use."""

    on: Variables = field(default_factory=dict)
    off: Variables = field(default_factory=dict)
    effort_name: str = "reasoning_effort"
    efforts: tuple[str, ...] = EFFORTS  # those that the template takes

    def variables(self, thinks: bool | None, effort: str | None) -> Variables:
        """For the template. An effort that it refuses becomes the nearest that it takes."""
        given: Variables = {}
        if thinks is not None:
            given = {"enable_thinking": thinks} | (self.on if thinks else self.off)
        if effort is None or (effort == "none" and self.effort_name in given):
            return given
        usable = [taken for taken in self.efforts if taken != "none" or effort == "none"]
        wanted = EFFORTS.index(effort)
        nearest = min(usable, key=lambda e: abs(EFFORTS.index(e) - wanted - 0.1), default=None)
        return given | ({self.effort_name: nearest} if nearest else {})


def find_thinking(render: Render, source: str, state: Callable[[str], ReasoningState]) -> Thinking:
    found = dict.fromkeys(filter(_IS_ABOUT_THINKING.search, _WORD.findall(source)))
    names = sorted(found, key=lambda name: name != "enable_thinking")[:_MAX_NAMES]

    def prompt(name: str, value: Any) -> str | None:
        return render([{"role": "user", "content": QUESTION}], True, {name: value})

    def rank(text: str | None) -> int:
        """How surely a prompt makes the model reason."""
        return -1 if text is None else _RANKS.get(state(text), 2)

    def quoted(words: tuple[str, ...]) -> list[str]:
        return [word for word in words if f'"{word}"' in source or f"'{word}'" in source]

    switches = []
    for name in (name for name in names if not _IS_EFFORT.search(name)):
        pairs: list[tuple[Any, Any]] = [(True, False)]
        pairs += zip(quoted(_ON_WORDS)[:1] * len(_OFF_WORDS), quoted(_OFF_WORDS), strict=False)
        for on, off in [(-1, 0)] if "budget" in name else pairs:
            with_on, with_off = prompt(name, on), prompt(name, off)
            if with_on and with_off and with_on != with_off:
                gain = rank(with_on) - rank(with_off)
                if gain < 0 or (gain == 0 and _IS_NEGATED.search(name)):
                    on, off = off, on
                switches.append((gain == 0, {name: on}, {name: off}))
                break
    _, on, off = min(switches, key=lambda switch: switch[0], default=(False, {}, {}))
    efforts = sorted(filter(_IS_EFFORT.search, names), key=lambda name: name != "reasoning_effort")
    effort = next(iter(efforts), None)
    if effort is None:
        return Thinking(on, off)
    prompts = {value: prompt(effort, value) for value in (*quoted(_OFF_WORDS), *EFFORTS)}
    taken = [value for value in EFFORTS if prompts[value]]
    closing = [value for value, text in prompts.items() if rank(text) == 0]
    opening = [value for value in taken if value not in closing]
    if not switches and closing and opening:  # then the effort is the switch
        default = rank(render([{"role": "user", "content": QUESTION}], True, {}))
        on = {} if default > 0 else {effort: "high" if "high" in opening else opening[-1]}
        off, taken = {effort: closing[0]}, opening
    return Thinking(on, off, effort, tuple(taken))
