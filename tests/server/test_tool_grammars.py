"""A custom tool's grammar as a regex, judged by llguidance, and its input as it streams."""

import json
import random
from itertools import product

import pytest
from llguidance import LLMatcher, LLTokenizer

from paceline.grammar.backends.guidance import Guidance
from paceline.messages import GrammarSpec
from paceline.server.lark_regex import GrammarRefused, from_lark, from_regex
from paceline.server.tools import InputReader, custom_input, tools_for_constraint
from tests.text.replies import FORMATS, STRING_ENDS, calls_of, plan_for, tool, write_calls

BYTES = LLTokenizer("byte")
EDITS = r"""
// A file of edits, in the manner of a coding agent's patches.
start: "== Open" LF edit+ "== Close" LF?
edit: create | remove
create: "== Create: " path LF ("+" /(.*)/ LF)+ -> lines
remove: "== Remove: " path LF
?path: /(.+)/

%import common.LF
"""
SUMS = """
start: sum
sum: sum "+" atom
   | atom
atom: "1" | "(" sum ")"
"""


def judge(grammar):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.get_error()

    def accepts(text):
        copy, data = matcher.deep_copy(), list(text.encode())
        return copy.try_consume_tokens(data) == len(data) and copy.is_accepting()

    return accepts


def as_argument(pattern):
    """Whether the backend lets a JSON string with this pattern hold a text."""
    schema = json.dumps({"type": "string", "pattern": pattern.regex})
    accepts = judge(Guidance.translate(GrammarSpec(form="json", source=schema)))
    return lambda text: accepts(json.dumps(text, ensure_ascii=False))


@pytest.mark.parametrize(
    ("grammar", "alphabet", "length"),
    [
        (SUMS, "1+()", 5),
        ('start: item\nitem: "a" ("," item)?', "a,", 7),
        ('start: "a" start | start "b" | "c"', "abc", 5),
        ('start: ["a"] "b"~2..3 C{2} ("a" | )\nC: "c"i', "abcC", 6),
        ('start: A "." | "*" "\\\\" | "\\"" "\\n"\nA: "a".."b"', 'abc.*\\"\n', 2),
        ('start: INT ("," INT)*\n%import common.INT\n%ignore " "', "1, ", 5),
        ("start: /a|b/ /\\/{1,2}b/ /./s", "ab/\n", 5),
    ],
)
def test_the_regex_takes_the_texts_that_the_grammar_does(grammar, alphabet, length):
    ours, theirs = as_argument(from_lark(grammar)), judge(grammar)
    texts = ["".join(p) for n in range(length + 1) for p in product(alphabet, repeat=n)]
    texts = [text for text in texts if text == text.strip(" ")]  # llguidance ignores only between
    assert any(map(theirs, texts))
    assert [text for text in texts if ours(text) != theirs(text)] == []


def test_edits():
    accepts = as_argument(from_lark(EDITS))
    text = '== Open\n== Create: a b.py\n+print("é\\n")\t# </x>\n+\n== Remove: c\n== Close'
    assert accepts(text) and accepts(text + "\n")
    assert not any(map(accepts, (text[:-1], text + "\n\n", text.replace("\n+\n", "\n\n"))))


@pytest.mark.parametrize("name", FORMATS)
def test_every_call_format_takes_what_fits_and_gives_nothing_else(name):
    form = {"type": "grammar", "grammar": {"syntax": "lark", "definition": EDITS}}
    custom = {"type": "custom", "custom": {"name": "edit", "format": form}}
    plan = plan_for(name, tools_for_constraint([custom, tool("ping")]))
    spec = GrammarSpec(form="structural_tag", source=plan.constraint()["structural_tag"])
    allows, fits = judge(Guidance.translate(spec)), as_argument(from_lark(EDITS))

    def written(text, *before):
        calls = [*before, ("edit", {"input": text})]
        if name == "lfm2":  # a string that is held to a pattern has escapes only in double quotes
            return f"<|tool_call_start|>{write_calls('pythonic', calls)}<|tool_call_end|>"
        return write_calls(name, calls)

    good = '== Open\n== Create: é.py\n+print("<a>\\n")\n== Close\n'
    assert allows(written(good))
    assert calls_of(plan.parser("").parse(written(good))) == [("edit", {"input": good})]

    replies = [written("bad"), written(good + "x"), written("bad", ("ping", {}))]
    replies.append(written(good.replace("<a>", STRING_ENDS.get(name, '"}'))))
    for plain, odd in ('": ', '":'), ('", ', '" , '), ("[", "[ "), ("(", " ("), (">", "> "):
        replies += [reply.replace(plain, odd) for reply in replies[:3]]
    replies.append('{"parameters": {"input": "bad"}, "name": "edit"}')
    for reply in filter(allows, replies):
        calls = calls_of(plan.parser("").parse(reply))
        assert all(fits(given["input"]) for called, given in calls if called == "edit"), reply


def test_only_nesting_is_bounded():
    pattern = from_lark(SUMS)
    accepts, depth = as_argument(pattern), pattern.nesting
    assert depth >= 8 and accepts("+".join("1" * 200))
    assert accepts("(" * depth + "1" + ")" * depth)
    assert not accepts("(" * (depth + 1) + "1" + ")" * (depth + 1))
    assert from_lark('start: "a" ("," start)?').nesting is None


@pytest.mark.parametrize(
    ("regex", "good", "bad"),
    [
        (r"^(?P<day>\d{1,2})-(?<month>[a-z]+)$", "12-may", "12-may "),
        ("^a$|^b$", "b", "ab"),
        ("(?i)^yes$", "YES", "yes!"),
        (r"[)(]\)", "()", "("),
    ],
)
def test_a_regex_matches_the_whole_input(regex, good, bad):
    accepts = as_argument(from_regex(regex))
    assert accepts(good) and not accepts(bad) and not accepts(f" {good}")


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('rule: "a"', "does not define `start`"),
        ("start: other", "does not define `other`"),
        ('start: "a"\nstart: "b"', "twice"),
        ('start: "(" start ")"', "matches no text"),
        ('start: ("a"', "line 1"),
        ('start: a\na[lazy]: "a"', "line 2"),
        ('start: %json {"type": "object"}', "%json"),
        ("start: /a)|(b/", "parenthesis"),
        ("start: /a#/x", "flag `x`"),
        ("%import common.SECRET\nstart: SECRET", "SECRET"),
        ("start: " + "(" * 5000, "deeply"),
        (
            "start: r0\nr40: /a/\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)),
            "65,536 characters",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(grammar, words):
    with pytest.raises(GrammarRefused, match=words):
        from_lark(grammar)


def test_no_text_raises_anything_else():
    rng = random.Random(0)
    pieces = ["start:", "\nA:", "\na:", "\n%ignore", " a", " A", " start", '"x"', '"\\u12"', '"..']
    pieces += [*'()[]|?*+/"\\~\n', "{1,}", "/[/", '"a".."b"', "~2", "%import common()", " -> b"]
    num_read = 0
    for _ in range(3000):
        try:
            from_lark("start:" + "".join(rng.choices(pieces, k=rng.randrange(7))))
            num_read += 1
        except GrammarRefused:
            pass
    assert num_read > 100


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_input_is_the_same_wherever_its_arguments_are_cut(ensure_ascii):
    text = 'a\n"b" \\n \\u0041 é 🦜\x01 "}'
    arguments = json.dumps({"input": text}, ensure_ascii=ensure_ascii, indent=1)
    for cut in range(len(arguments)):
        reader = InputReader()
        first = reader.feed(arguments[:cut])
        assert first + reader.feed(arguments[cut:]) + reader.finish({"input": text}) == text
        assert custom_input(arguments[:cut], None) == first
    assert custom_input('{"code": "x"}', {"code": "x"}) == "x"
