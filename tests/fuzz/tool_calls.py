"""Tool-call parsers: no text makes one raise, and where it is cut changes nothing."""

from paceline.text.reply import ReplyFormat, ReplyPlan
from tests.text.replies import FORMATS, STRING_ENDS, TOOLS, calls_of, named, plan_for, write_calls
from tests.text.test_reply_streaming import FRAGMENTS, is_json_or_its_start, streamed, without_ids

_NUMBERS = "0", "9", "f", "0x", "0b", "-", ".", "e", "_", "inf", "nan", "True"
_FRAGMENTS = (*FRAGMENTS, *_NUMBERS, "</parameter>", "[CALL_ID]", '"id"', "count", "\\U", "\\x")
_FRAGMENTS += tuple(dict.fromkeys(STRING_ENDS.values()))
_PLANS = [(name, plan_for(name, parallel=parallel)) for name in FORMATS for parallel in (1, 0)]
_PLANS += [("granite", ReplyPlan(ReplyFormat(), TOOLS, how)) for how in ("required", named("save"))]


def check(choices):
    name, plan = choices.pick(_PLANS)
    calls = choices.some(lambda: _call(choices), 1 + plan.use.parallel, least=1)
    written = write_calls(name, calls)
    if plan.use.mode == "auto" and _can_be_read_back(name, calls):
        assert calls_of(plan.parser("").parse(written)) == calls, written

    text = choices.damaged(written, _FRAGMENTS)
    whole = plan.parser("").parse(text)
    assert without_ids(in_pieces(choices, plan, "", text)) == without_ids(whole), text
    assert plan.use.parallel or len(whole.calls) <= 1, text
    for call in whole.calls:
        call.arguments.encode()  # half of a surrogate pair could not be sent
        assert is_json_or_its_start(call.arguments + " "), text  # json trips on a last \u0001
    if not whole.calls:
        assert whole.content == text, text
    return "calls" if whole.calls else "content"


def _can_be_read_back(name, calls):
    """Some formats have no escapes, and some have no quotes for keys or for undeclared values."""
    if name in ("gemma4", "minimax_m3") and any("place" in given for _, given in calls):
        return False
    return name not in STRING_ENDS or STRING_ENDS[name] not in str(calls)


def in_pieces(choices, plan, prompt, text):
    cuts = [0]
    for piece in choices.cut(text):
        cuts.append(cuts[-1] + len(piece))
    return streamed(plan, prompt, text, cuts)


def _call(choices):
    makers = {
        "text": lambda: choices.text(_FRAGMENTS, 4),
        "count": lambda: choices.pick((0, -7, 10**30)),
        "ratio": choices.number,
        "force": lambda: choices.one_in(2),
        "tags": lambda: choices.some(lambda: choices.text(_FRAGMENTS, 2), 2),
        "place": lambda: {"more": choices.value(_FRAGMENTS)},
    }
    keys = choices.some(lambda: choices.pick(list(makers)), 3)
    return choices.pick(("save", "save.all")), {key: makers[key]() for key in keys}
