"""The markers around a model's reasoning and its answer, and where a prompt leaves it."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple


class ReasoningMarkers(NamedTuple):
    start: str
    end: str
    # These two tell a constraint that waits for the end of reasoning what else to expect.
    lead: str = ""  # what the model must write between the end and the constrained text
    may_hold_calls: bool = False  # then the reply may end before its reasoning does


class Framing(NamedTuple):
    """Markup around the content, in formats whose reply is a series of messages."""

    turn: str = ""  # begins each message but the first
    starts: tuple[str, ...] = ()  # begin content. The first is that of the final answer.
    ends: tuple[str, ...] = ()

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.turn, *self.starts, *self.ends)))


class ReasoningStyle(NamedTuple):
    markers: ReasoningMarkers | None
    framing: Framing = Framing()


def _style(start: str, end: str, *framing: str | tuple[str, ...]) -> ReasoningStyle:
    return ReasoningStyle(ReasoningMarkers(start, end), Framing(*framing))  # type: ignore[arg-type]


def _tags(name: str, answer: str = "") -> ReasoningStyle:
    framing = ("", (f"<{answer}>",), (f"</{answer}>",)) if answer else ()
    return _style(f"<{name}>", f"</{name}>", *framing)


_STYLES = {
    "qwen3 qwen4 deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 glm45 glm47 holo2 hy_v3 hy_v4 "
    "granite_thinking_parser kimi_k2 ling3 mimo minicpmv minimax_m2 minimax_m2_append_think "
    "nano_v3 nemotron_v3 olmo3 poolside_v1 ripple step3 step3p5 step5 zaya": _tags("think"),
    "mistral": _style("[THINK]", "[/THINK]"),
    "seed_oss": _tags("seed:think"),
    "minimax_m3": _tags("mm:think"),
    "k2_horizon": _tags("ifm|think"),
    "ernie45": _tags("think", answer="response"),
    "hunyuan_a13b": _tags("think", answer="answer"),
    "gemma4": _style("<|channel>thought", "<channel|>"),
    "apertus": _style("<|inner_prefix|>", "<|inner_suffix|>"),
    "plamo3": _style("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),
    "ergo": _style("<ctrl1>", "<ctrl2>"),
    "granite": _style("Here is my thought process:", "Here is my response:"),
    "openai_gptoss beam": _style(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant",
        (
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>final <|constrain|>JSON<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        ("<|end|>", "<|return|>", "<|call|>"),
    ),
    "cohere_command4 cohere_command3": _style(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        "",
        ("<|START_RESPONSE|>", "<|START_TEXT|>"),
        ("<|END_RESPONSE|>", "<|END_TEXT|>"),
    ),
    "kimi_k3": _style(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        "",
        ("<|open|>response<|sep|>",),
        ("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    "muse muse_glimmer musespark": _style(
        " to=self<|message|>",
        "<|eom|>",
        "<|start|>assistant",
        (" to=user<|message|>", " to=commentary<|message|>"),
        ("<|eom|>", "<|eot|>"),
    ),
    "inkling": _style(
        "<|content_thinking|>",
        "<|end_message|>",
        "<|message_model|>",
        ("<|content_text|>",),
        ("<|end_message|>", "<|content_model_end_sampling|>"),
    ),
}
STYLES = {name: style for names, style in _STYLES.items() for name in names.split()}
# These stand for several spellings, so what the checkpoint shows comes before any entry above.
BY_CHECKPOINT = ("hf", "cohere_command3", "cohere_command4", "ernie5", "hy_v3", "hy_v4")
REASONING_PARSERS = tuple(sorted({*STYLES, *BY_CHECKPOINT}))
# K2 Horizon's prompt opens another pair of markers for each effort.
_BY_EFFORT = {"<ifm|think>": ("ifm|think_fast", "ifm|think_faster")}


class ReasoningState(Enum):
    """Where a prompt leaves the model."""

    MAY_OPEN = auto()  # the reply reasons if it begins with the start marker
    OPENED = auto()  # the prompt ends with the start marker
    UNDER_WAY = auto()  # the prompt ends with some reasoning, which the reply continues
    CLOSED = auto()


def markers_after(prompt: str, markers: ReasoningMarkers) -> ReasoningMarkers:
    for name in _BY_EFFORT.get(markers.start, ()):
        if prompt.rstrip().endswith(f"<{name}>"):
            return ReasoningMarkers(f"<{name}>", f"</{name}>")
    return markers


def state_after(
    prompt: str, markers: ReasoningMarkers, turn_marks: Iterable[str]
) -> ReasoningState:
    """Only the last turn counts: a marker that a user wrote has a turn's mark after it."""
    start, end = prompt.rfind(markers.start), prompt.rfind(markers.end)
    is_open = start >= (end + len(markers.end) if end >= 0 else 0)
    if not is_open and end < 0:
        return ReasoningState.MAY_OPEN
    tail = prompt[start + len(markers.start) if is_open else end + len(markers.end) :]
    if not tail.strip():
        return ReasoningState.OPENED if is_open else ReasoningState.CLOSED
    if any(mark in tail for mark in turn_marks):
        return ReasoningState.MAY_OPEN
    return ReasoningState.UNDER_WAY if is_open else ReasoningState.CLOSED
