"""Random walks through each backend's masks must end in JSON that fits the schema."""

import itertools
import json

import jsonschema
import numpy as np
import pytest

from paceline.config.structured import BACKENDS
from paceline.grammar.errors import GrammarError, Unsupported
from tests.grammar.schemas import (
    BOOLEAN,
    ENFORCEABLE,
    INTEGER,
    NULL,
    REFUSED,
    STRING,
    array,
    record,
)
from tests.grammar.support import PERSON, check_json, compiled, matches

# Walks for each schema, and how many of the schemas a backend must take.
PLAN = {
    "guidance": (6, len(ENFORCEABLE)),
    "xgrammar": (4, 41),
    "outlines": (4, 32),
    "lm-format-enforcer": (1, 25),
}


@pytest.fixture(scope="module")
def weights(vocabulary):
    """They favour short and closing tokens, so that walks end."""

    def weight(text):
        if text in (b'"', b"}", b"]", b","):
            return 2500
        return 60 if any(byte in text for byte in b'"]},') else 8 if len(text) == 1 else 1

    return np.array([weight(text) if text.strip() else 0.5 for text in vocabulary.texts])


def walk(matcher, vocabulary, weights, rng):
    """The text, or None if it grew too long."""
    token_ids = []
    for _ in range(250):
        allowed = matcher.allowed() & ~(1 << vocabulary.eos_token_ids[0])
        if matcher.can_end() and (not allowed or rng.random() < 0.7):
            return vocabulary.join(token_ids).decode()
        packed = np.frombuffer(allowed.to_bytes(vocabulary.mask_bytes, "little"), np.uint8)
        ids = np.flatnonzero(np.unpackbits(packed, bitorder="little"))
        token_ids.append(int(rng.choice(ids, p=weights[ids] / weights[ids].sum())))
        assert matcher.accept(token_ids[-1])
    return None


@pytest.mark.parametrize("name", BACKENDS)
def test_what_a_backend_accepts_it_enforces(load_backend, vocabulary, weights, name):
    (num_walks, least_accepted), rng = PLAN[name], np.random.default_rng(0)
    num_accepted = num_finished = 0
    for schema in ENFORCEABLE.values():
        try:
            new_matcher = compiled(load_backend(name), vocabulary, "json", schema)
        except Unsupported:
            continue
        num_accepted += 1
        for _ in range(num_walks):
            if (text := walk(new_matcher(), vocabulary, weights, rng)) is not None:
                check_json(text, schema)
                num_finished += 1
    assert num_accepted >= least_accepted
    assert num_finished >= 0.9 * num_accepted * num_walks


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("keyword", REFUSED)
def test_what_no_backend_enforces_is_refused_by_name(load_backend, vocabulary, name, keyword):
    with pytest.raises(GrammarError) as caught:
        compiled(load_backend(name), vocabulary, "json", REFUSED[keyword])
    assert f" {keyword}" in str(caught.value)


@pytest.fixture
def fits(load_backend, vocabulary):
    def fits(schema, value, name="guidance", **options):
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        new = compiled(load_backend(name), vocabulary, "json", schema, any_spelling=True, **options)
        return matches(new, vocabulary.spell(text.encode()))

    return fits


@pytest.mark.parametrize("case", ["one of required", "not required", "if required", "dependency"])
def test_rewritten_logic_allows_the_same_objects(fits, case):
    schema = ENFORCEABLE[case]
    for present in itertools.product([False, True], repeat=3):
        value = dict.fromkeys(itertools.compress("abc", present))
        assert fits(schema, value) == jsonschema.Draft202012Validator(schema).is_valid(value), value


@pytest.mark.parametrize(
    "branches",
    [
        [{"enum": [1, 2]}, {"enum": [2.0, 3]}],
        [INTEGER | {"maximum": 2}, INTEGER | {"minimum": 2}],
        [STRING | {"pattern": "^ab?"}, STRING | {"pattern": "^ac"}],
        [STRING | {"pattern": "^a|b"}, STRING | {"pattern": "^b"}],
        [record(a=NULL), record(b=NULL)],
        [{"properties": {"k": {"const": k}}, "required": ["k"]} for k in "ab"],  # both take null
        [{"type": "object", "properties": {"k": {"const": k}}} for k in "ab"],  # both take {}
    ],
    ids=str,
)
def test_overlapping_branches_are_never_taken_for_disjoint(fits, branches):
    with pytest.raises(Unsupported, match="oneOf"):
        fits({"oneOf": branches}, "0", closed_objects=True)


@pytest.mark.parametrize(
    "schema",
    [
        record(a=BOOLEAN, b=NULL),
        ENFORCEABLE["all of"],
        ENFORCEABLE["any of"],
        {"$defs": {"x": record(a=BOOLEAN)}, "allOf": [{"$ref": "#/$defs/x"}, record(b=NULL)]},
        {"anyOf": [record(a=BOOLEAN, b=NULL), record(c=NULL)]},
    ],
)
def test_closing_an_object_keeps_all_that_it_names(fits, schema):
    value = {"a": True, "b": None}
    assert fits(schema, value | {"z": 1})
    assert fits(schema, value, closed_objects=True)
    assert not fits(schema, value | {"z": 1}, closed_objects=True)


@pytest.mark.parametrize("name", BACKENDS)
def test_whitespace_is_bounded(fits, name):
    def spaced(count):
        return '{"name":' + " " * count + '"a","adult":true,"pets":[]}'

    assert fits(PERSON, spaced(1), name) and not fits(PERSON, spaced(60), name)
    assert fits(PERSON, spaced(0), name, whitespace="")
    assert not fits(PERSON, spaced(1), name, whitespace="")
    if name in ("guidance", "outlines"):
        assert fits(PERSON, spaced(60), name, whitespace=" {0,60}")


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("number", [2**53 + 1, 2**63 - 1, 2**63, 10**21 + 1])
def test_a_long_integer_is_written_exactly_or_refused(fits, name, number):
    is_rounded = number >= 2**63 or (name, number) == ("guidance", 2**53 + 1)
    if is_rounded and name != "lm-format-enforcer":
        with pytest.raises(Unsupported, match="too many digits"):
            fits({"enum": [{"id": number}]}, "0", name)
    else:
        assert fits({"const": number}, number, name)


@pytest.mark.parametrize(
    "bound, inside, outside",
    [
        ({"minimum": 2**53 + 1}, 2**53 + 2, 2**53),
        ({"exclusiveMinimum": 2**53}, 2**53 + 4, 2**53),
        ({"maximum": 10**18 - 1}, 10**18 - 1000, 10**18),
        ({"maximum": 2**63 - 1}, 2**63 - 1, 2**63),
    ],
)
def test_a_long_bound_is_never_rounded_outward(fits, bound, inside, outside):
    assert fits(INTEGER | bound, inside) and not fits(INTEGER | bound, outside)


def test_a_range_beyond_64_bits_is_refused(fits):
    with pytest.raises(Unsupported, match="minimum"):
        fits(INTEGER | {"minimum": 2**63, "maximum": 2**64}, "0")


def test_dependencies_of_two_drafts_both_hold(fits):
    schema = {"properties": dict.fromkeys("abc", NULL), "dependencies": {"a": ["b"]}}
    both = schema | {"dependentRequired": {"a": ["c"]}}
    assert [n for n in ("ab", "ac", "abc") if fits(both, dict.fromkeys(n))] == ["abc"]
    with pytest.raises(GrammarError, match="dependentRequired"):
        fits(schema | {"dependentRequired": 1}, "0")


@pytest.mark.parametrize("case", ["open object", "open patterns", "typed others"])
def test_an_escaped_key_cannot_stand_in_for_a_named_one(fits, case):
    start = '{"a":true,' if case == "open object" else '{"a":null,'
    value = "1" if case == "open object" else "true"
    assert fits(ENFORCEABLE[case], f'{start}"Z":{value}}}')
    assert not fits(ENFORCEABLE[case], rf'{start}"\u0061":{value}}}')


def test_a_string_may_escape_any_character(fits):
    assert fits(record(a=STRING | {"maxLength": 2}), {"a": "é🙂"})  # as \u00e9\ud83d\ude42
    assert not fits(record(a=STRING), r'{"a":"\ud83d"}')


def test_a_schema_that_never_ends_is_refused(fits):
    for schema in record(next={"$ref": "#"}), array({"$ref": "#"}, minItems=1):
        with pytest.raises(GrammarError, match="without end"):
            fits(schema, "0")


def test_an_object_may_have_a_thousand_optional_properties(fits):
    schema = {"type": "object", "properties": {f"key{i}": NULL for i in range(1000)}}
    assert fits(schema, {"key0": None, "key999": None})


def test_dates_exist(fits):
    days = {"2024-02-29": True, "2000-02-29": True, "1900-02-29": False, "2023-04-31": False}
    assert {day: fits(ENFORCEABLE["date"], f'"{day}"') for day in days} == days
    assert {day: fits(ENFORCEABLE["date"] | {"pattern": "-0"}, f'"{day}"') for day in days} == days


def test_a_schema_cannot_switch_checks_off(fits):
    with pytest.raises(Unsupported, match="oneOf"):
        fits(REFUSED["oneOf"] | {"x-guidance": {"coerce_one_of": True, "lenient": True}}, "0")
