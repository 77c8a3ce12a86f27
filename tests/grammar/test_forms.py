"""Which texts structural tags and grammars match, in both backends that have them."""

import pytest

from paceline.grammar.errors import GrammarError
from paceline.text.auto import get_tokenizer
from tests.grammar.support import compiled, matches


def text(value):
    return {"type": "const_string", "value": value}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def sequence(*elements):
    return {"type": "sequence", "elements": list(elements)}


ANY = {"type": "any_text"}
NUMBER = {"type": "json_schema", "json_schema": {"type": "integer"}}
F, G = tag("<f=a>", NUMBER, "</f>"), tag("<f=ab>", ANY, "</f>")
TRIGGERED = {"type": "triggered_tags", "triggers": ["<f="], "tags": [F, G]}
SEPARATED = {"type": "tags_with_separator", "tags": [F, G], "separator": "\n"}
ONE = "<f=a>1</f>"
SPECIAL = tag("<|im_start|>f", NUMBER, "<|im_end|>")

# A format, texts that it matches, and texts that it does not.
TAGS = {
    "triggered": (
        TRIGGERED,
        ["", "a <f b", f"x{ONE}y<f=ab>any <f= é</f>z"],
        ["<f=b>", "<f=a>x</f>", "<f=a>1", f"{ONE}<f="],
    ),
    "at least one": (TRIGGERED | {"at_least_one": True}, [ONE, f"{ONE} {ONE}."], ["", f" {ONE}"]),
    "stop after first": (TRIGGERED | {"stop_after_first": True}, ["x", f"x{ONE}"], [f"{ONE}x"]),
    "separated": (SEPARATED, ["", ONE, f"{ONE}\n{ONE}"], [f"{ONE}\n", ONE * 2, "x"]),
    "exactly one": (
        SEPARATED | {"at_least_one": True, "stop_after_first": True},
        [ONE],
        ["", f"{ONE}\n{ONE}"],
    ),
    "separator like the end": (
        tag("[", SEPARATED, "\n</all>"),
        [f"[{ONE}\n{ONE}\n</all>"],
        [f"[{ONE}</all>"],
    ),
    "first end closes": (tag("<", ANY, [">", "!"]), ["<a>", "<!"], ["<a>b>", "<a"]),
    "excludes": (tag("<", ANY | {"excludes": ["no"]}, ">"), ["<on>"], ["<a no>"]),
    "regex before its like": (
        sequence({"type": "regex", "pattern": "[a-z]+"}, text("end")),
        ["bend", "endend"],
        ["end", "b"],
    ),
    "or": ({"type": "or", "elements": [text("a"), text("ab"), F]}, ["a", "ab", ONE], ["b"]),
    "repeats": (
        sequence(
            {"type": "optional", "content": text("-")},
            {"type": "plus", "content": text("a")},
            {"type": "star", "content": F},
        ),
        ["a", f"-aa{ONE}{ONE}"],
        ["-", ONE],
    ),
    "gbnf": (
        tag("<", {"type": "grammar", "grammar": 'root ::= "(" root ")" | "x"'}, ">"),
        ["<((x))>"],
        ["<(x>"],
    ),
    "gbnf before its like": (
        tag("<", {"type": "grammar", "grammar": 'root ::= part\npart ::= "a]"+'}, "ab"),
        ["<a]ab", "<a]a]ab"],
        ["<ab", "<a]"],
    ),
    "regex before a regex": (
        sequence(NUMBER, *({"type": "regex", "pattern": p} for p in ("(ax)+", "ab"))),
        ["1axab", "1axaxab"],
        ["1ab", "1axa"],
    ),
    "repeat before its like": (
        tag(
            "<",
            sequence({"type": "regex", "pattern": "(axy)+"}, text("a"), text("xb"), NUMBER),
            ">",
        ),
        ["<axyaxb1>"],
        ["<axb1>"],
    ),
    "lark": (
        tag("<", {"type": "grammar", "grammar": 'start: "(" start ")" | "x"'}, ">"),
        ["<((x))>"],
        ["<(x>"],
    ),
    "special markers": (
        TRIGGERED | {"triggers": ["<|im_start|>"], "tags": [SPECIAL]},
        ["a<|im_start|>f1<|im_end|>"],
        ["<|im_start|>g", "<|im_start|>f<|im_end|>", "<|endoftext|>"],
    ),
}
GBNF = {
    'root ::= [0-9]+ "0"': (["120"], ["12"]),
    'root ::= start Start\nstart ::= "a"\nStart ::= "b"': (["ab"], ["aa"]),
    r'root ::= "\u00e9\x41" [\u00e0-\u00e9] [^a]': (["éAà\n"], ["éAàa"]),
    'root ::= ("a" | "b"){2,3}': (["ab", "bbb"], ["a", "aaaa"]),
    'root ::= (("a"){2})? ("b"+)*': (["", "aa", "aabb"], ["a", "aaaa"]),
    'root ::= "éé" | "é" "é" | ("é" | "é") "é"': (["éé"], ["é"]),
    'root ::= "a"{0} "b"': (["b"], ["ab"]),
    'root ::= "a\x7f"': (["a\x7f"], ["a"]),
    "root ::= [a&&b] [a~~b] [+--]": (["&~,", "ab-"], ["ab."]),
}


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return get_tokenizer(smollm)


@pytest.fixture(params=["guidance", "xgrammar"])
def verdicts(request, load_backend, vocabulary, tokenizer):
    def verdicts(form, source, texts):
        new = compiled(load_backend(request.param), vocabulary, form, source, any_spelling=True)
        return [matches(new, tokenizer.encode(text, False)) for text in texts]

    return verdicts


@pytest.mark.parametrize("case", TAGS)
def test_structural_tags(verdicts, case):
    form, good, bad = TAGS[case]
    found = verdicts("structural_tag", {"type": "structural_tag", "format": form}, good + bad)
    assert found == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize("source", GBNF)
def test_gbnf(verdicts, source):
    good, bad = GBNF[source]
    assert verdicts("gbnf", source, good + bad) == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize("body", ['"a"{²}', r'"\U00110000"', r'"\UFFFFFFFF"'])
def test_a_bad_number_in_gbnf_is_called_malformed(load_backend, vocabulary, body):
    with pytest.raises(GrammarError, match="malformed"):
        compiled(load_backend("guidance"), vocabulary, "gbnf", f"root ::= {body}")


def test_deep_gbnf_is_refused_plainly(load_backend, vocabulary):
    source = "root ::= " + "(" * 500 + '"a"' + ")" * 500
    with pytest.raises(GrammarError, match="deeply nested"):
        compiled(load_backend("guidance"), vocabulary, "gbnf", source)


@pytest.mark.parametrize(
    "form, word",
    [
        ({"type": "dispatch"}, "dispatch"),
        (ANY | {"max_tokens": 3}, "max_tokens"),
        (NUMBER | {"style": "qwen_xml"}, "qwen_xml"),
        (TRIGGERED | {"triggers": ["<g"]}, "trigger"),
        (TRIGGERED | {"tags": []}, "tags"),
        (tag("<", NUMBER | {"json_schema": {"contains": {"const": 1}}}, ">"), "contains"),
    ],
)
def test_what_a_tag_cannot_do_is_refused_by_name(verdicts, form, word):
    with pytest.raises(GrammarError, match=word):
        verdicts("structural_tag", {"format": form}, [])
