"""Random walks through each backend's masks must end in JSON that fits the schema."""

import itertools
import json
import random

import jsonschema
import numpy as np
import pytest

from paceline.config.structured import BACKENDS
from paceline.grammar.errors import GrammarError, Unsupported
from tests.fuzz import matching
from tests.fuzz.schemas import loads_unless_repeated
from tests.grammar.schemas import (
    BOOLEAN,
    ENFORCEABLE,
    INTEGER,
    NULL,
    OPTIONAL,
    REFUSED,
    STRING,
    UNBREAKABLE,
    array,
    record,
)
from tests.grammar.support import PERSON, check_json, compiled, matches, over_bytes

# Over a real vocabulary: walks for each schema, and which of the schemas are walked.
PLAN = {"guidance": (6, 1), "xgrammar": (4, 2), "outlines": (4, 4), "lm-format-enforcer": (1, 6)}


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
    (num_walks, stride), rng = PLAN[name], np.random.default_rng(0)
    schemas, num_finished = list(ENFORCEABLE.values())[::stride], 0
    for schema in schemas:
        new_matcher = compiled(load_backend(name), vocabulary, "json", schema)
        for _ in range(num_walks):
            if (text := walk(new_matcher(), vocabulary, weights, rng)) is not None:
                check_json(text, schema)
                num_finished += 1
    assert num_finished >= 0.9 * len(schemas) * num_walks


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("schemas", [ENFORCEABLE, UNBREAKABLE], ids=["enforceable", "unbreakable"])
def test_every_backend_takes_the_same_schemas(name, schemas):
    rng = random.Random(0)
    for case, schema in schemas.items():
        new_matcher = compiled(over_bytes(name), matching.VOCABULARY, "json", schema)
        texts = list(filter(None, (matching.walk(new_matcher(), rng) for _ in range(4))))
        assert texts, case
        for text in texts:
            if loads_unless_repeated(text) is not NotImplemented:
                check_json(text, schema)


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
        [INTEGER | {"maximum": 2}, INTEGER | {"minimum": 2}],
        [STRING | {"pattern": "^ab?"}, STRING | {"pattern": "^ac"}],
        [STRING | {"pattern": "^a|b"}, STRING | {"pattern": "^b"}],
        [record(a=NULL), record(b=NULL)],
        [{"properties": {"k": {"const": k}}, "required": ["k"]} for k in "ab"],  # both take null
        [{"type": "object", "properties": {"k": {"enum": [k, "c"]}}} for k in "ab"],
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
    assert fits(schema, value | {"z": 1}, closed_objects=False)
    assert fits(schema, value) and not fits(schema, value | {"z": 1})


@pytest.mark.parametrize(
    "schema, allowed, masked",
    [
        (record(a=NULL) | {"required": ["a", "b"]}, "ab", "abz"),
        (record(a=NULL) | {"additionalProperties": True}, "az", "z"),
        (record(a=NULL) | {"minProperties": 2}, "az", "a"),
        (OPTIONAL | {"minProperties": 2}, "ac", "az"),
        (record(a=NULL) | {"patternProperties": {"^x": NULL}}, "ax", "az"),
        (OPTIONAL | {"dependentRequired": {"a": ["y"]}}, "ay", "ayz"),
        (OPTIONAL | {"anyOf": [{"required": ["x"]}, record(y=NULL)]}, "axy", "axz"),
        ({"anyOf": [record(a=NULL), record(b=NULL)]}, "b", "ab"),
        ({"type": "object", "properties": {}, "minProperties": 1}, "z", ""),
        ({"type": "object", "properties": {"a": False}}, "z", "a"),
        ({"type": "object", "required": ["a"]}, "az", "z"),
        ({"type": "object", "dependentRequired": {"a": ["b"]}}, "z", "a"),
        (record(a=NULL) | {"unevaluatedProperties": NULL}, "az", "z"),
    ],
    ids=str,
)
def test_by_default_an_object_gets_only_the_keys_that_it_lists(fits, schema, allowed, masked):
    assert fits(schema, dict.fromkeys(allowed)) and not fits(schema, dict.fromkeys(masked))


def test_parts_that_describe_one_inner_object_are_closed_together(fits):
    schema = {"allOf": [record(inner=record(a=NULL)), record(inner=record(b=NULL))]}
    assert fits(schema, {"inner": dict.fromkeys("ab")})
    assert not fits(schema, {"inner": dict.fromkeys("abz")})


@pytest.mark.parametrize("name", ["guidance", "xgrammar", "outlines"])
def test_a_set_has_any_items_but_none_twice(fits, name):
    words = array(STRING, uniqueItems=True)
    schema = record(**{"é,[": array(words), "list": array(STRING)})

    def allows(*sets):
        value = {"é,[": sets, "list": ["a", "a"]}
        return fits(schema, json.dumps(value, ensure_ascii=False), name)

    assert allows(["python", "pythons", "py", 'py"', ""], ["python"])
    assert not allows(["a", "python", "b", "python"]) and not allows(["", ""])


def test_a_set_masks_an_item_that_could_only_end_as_a_repeat(load_backend, vocabulary):
    schema = array(STRING | {"format": "date"}, uniqueItems=True)
    matcher = compiled(load_backend("guidance"), vocabulary, "json", schema, any_spelling=True)()
    assert all(map(matcher.accept, vocabulary.spell(b'["2024-01-30","2024-01-31","2024-01-')))
    allowed = [d for d in "0123" if matcher.allowed() >> vocabulary.spell(d.encode())[0] & 1]
    assert allowed == ["0", "1", "2"]


def test_a_tag_with_a_default_must_be_written(fits):
    schema = ENFORCEABLE["one of optional tags"]
    assert fits(schema, {"k": "b"}) and not fits(schema, {})


@pytest.mark.parametrize("name", BACKENDS)
def test_whitespace_is_bounded(fits, name):
    def spaced(count):
        return '{"name":' + " " * count + '"a","adult":true,"pets":[]}'

    assert fits(PERSON, spaced(1), name) and not fits(PERSON, spaced(60), name)
    assert fits(PERSON, spaced(0), name, whitespace="")
    assert not fits(PERSON, spaced(1), name, whitespace="")
    assert fits(PERSON, spaced(60), name, whitespace=" {0,60}")


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("number", [2**53 + 1, 2**63 - 1, 2**63, 10**21 + 1])
def test_a_long_integer_is_written_exactly(fits, name, number):
    assert fits({"const": number}, number, name) and not fits({"const": number}, number - 1, name)


@pytest.mark.parametrize(
    "bound, inside, outside",
    [
        ({"minimum": 2**53 + 1}, 2**53 + 1, 2**53),
        ({"exclusiveMinimum": 2**53}, 2**53 + 1, 2**53),
        ({"maximum": 10**18 - 1}, 10**18 - 1, 10**18),
        ({"minimum": 2**63, "maximum": 2**64}, 2**64, 2**63 - 1),
        ({"maximum": 2**63 - 1}, 2**63 - 1, 2**63),
    ],
)
def test_a_long_bound_is_never_rounded(fits, bound, inside, outside):
    assert fits(INTEGER | bound, inside) and not fits(INTEGER | bound, outside)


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
    assert fits(ENFORCEABLE[case], f'{start}"Z":{value}}}', closed_objects=False)
    assert not fits(ENFORCEABLE[case], rf'{start}"\u0061":{value}}}', closed_objects=False)


def test_a_string_may_escape_any_character(fits):
    assert fits(record(a=STRING | {"maxLength": 2}), {"a": "é🙂"})  # as \u00e9\ud83d\ude42
    assert not fits(record(a=STRING), r'{"a":"\ud83d"}')


def test_a_schema_that_never_ends_is_refused(fits):
    for schema in record(next={"$ref": "#"}), array({"$ref": "#"}, minItems=1):
        with pytest.raises(GrammarError, match="without end"):
            fits(schema, "0")


def test_a_contradiction_is_refused_with_its_place(fits):
    with pytest.raises(GrammarError, match="property 'b', nothing fits type and minimum and max"):
        fits(record(a=record(b=INTEGER | {"minimum": 2, "maximum": 1})), "0")


def test_an_object_may_have_a_thousand_optional_properties(fits):
    schema = {"type": "object", "properties": {f"key{i}": NULL for i in range(1000)}}
    assert fits(schema, {"key0": None, "key999": None})


@pytest.mark.parametrize(
    "keywords, allowed, masked",
    [
        ({"contentEncoding": "base64"}, "YQ==", "Y"),
        ({"format": "time", "pattern": r"^\d\d:\d\d$"}, "10:00", "10:00:00Z"),
        ({"pattern": r"^(?=.*\p{Extended_Pictographic})[^a]+$"}, "🙂!", "!"),
    ],
)
def test_what_zod_says_of_strings(fits, keywords, allowed, masked):
    schema = STRING | keywords
    assert fits(schema, f'"{allowed}"') and not fits(schema, f'"{masked}"')


def test_dates_exist(fits):
    days = {"2024-02-29": True, "2000-02-29": True, "1900-02-29": False, "2023-04-31": False}
    assert {day: fits(ENFORCEABLE["date"], f'"{day}"') for day in days} == days
    assert {day: fits(ENFORCEABLE["date"] | {"pattern": "-0"}, f'"{day}"') for day in days} == days


def test_a_schema_cannot_switch_checks_off(fits):
    with pytest.raises(Unsupported, match="oneOf"):
        fits(REFUSED["oneOf"] | {"x-guidance": {"coerce_one_of": True, "lenient": True}}, "0")
