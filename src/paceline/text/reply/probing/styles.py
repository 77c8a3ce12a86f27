"""Finding the markers around reasoning and around the answer."""

from paceline.text.reply.markup.layout import TAG
from paceline.text.reply.probing.atoms import beyond
from paceline.text.reply.probing.authors import ANSWER, NAMES, TEXTS, THOUGHT, Author
from paceline.text.reply.reasoning import STYLES, Framing, ReasoningMarkers, ReasoningStyle

_MAX_MARKER_CHARS = 96


def find_style(author: Author, fallback: ReasoningStyle | None) -> ReasoningStyle:
    """`fallback` is for a template that writes no reasoning."""
    text = author.write(ANSWER, THOUGHT)
    if THOUGHT not in text and author.writes_calls:  # some keep it only beside calls
        text = author.write(reasoning=THOUGHT, calls=[(NAMES[0], TEXTS)])
    before, found, after = text.partition(THOUGHT)
    style = (_known(before, after) or _derived(author, before, after)) if found else None
    markers, framing = style or fallback or ReasoningStyle(None)
    start, turn = _answer_start(author, markers), ""
    if framing.markers:  # a family's checkpoints differ in which header the final answer has
        starts = sorted(framing.starts, key=lambda known: known.strip() != start)
        return ReasoningStyle(markers, framing._replace(starts=tuple(starts)))
    if not start:
        return ReasoningStyle(markers)
    ends = TAG.findall(author.plain.partition(ANSWER)[2])[:1]
    if style and markers and ANSWER in after:
        between = after.partition(markers.end)[2].partition(ANSWER)[0]
        turn = between.partition(start.strip())[0].strip()
        ends += [markers.end] * bool(turn)
    return ReasoningStyle(markers, Framing(turn, (start,), tuple(dict.fromkeys(ends))))


def _known(before: str, after: str) -> ReasoningStyle | None:
    for style in STYLES.values():
        start, end, *_ = style.markers or ("", "")
        if after.lstrip().startswith(end) and before.rstrip().endswith(start.strip()):
            return style
    return None


def _derived(author: Author, before: str, after: str) -> ReasoningStyle | None:
    if (closer := TAG.match(after.lstrip())) is None:
        return None
    end = closer[0]
    start = beyond(author.prompt, before)[0].strip()
    if not start:  # then the prompt opens reasoning, with words of its own or with its last tag
        start = beyond(before, author.prompt)[0].strip()
        if not start or end in start:
            start = "".join(TAG.findall(before)[-1:])
    if not 0 < len(start) <= _MAX_MARKER_CHARS or start == end:
        return None
    if start in author.plain and end not in author.plain.partition(ANSWER)[0]:
        return None  # an answer would be taken for reasoning
    return ReasoningStyle(ReasoningMarkers(start, end))


def _answer_start(author: Author, markers: ReasoningMarkers | None) -> str:
    header, found, _ = author.plain.partition(ANSWER)
    start, is_whole = beyond(author.prompt, header, markers)
    if not found or not start.strip() or len(start) > _MAX_MARKER_CHARS:
        return ""
    if TAG.search(start):
        return start.strip()
    return start.lstrip() if is_whole and author.prompt else ""
