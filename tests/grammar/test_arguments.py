"""A tool's arguments: `lenient` masks no valid value, and `any_order` allows only valid ones."""

import json
import random

import pytest

from tests.fuzz.matching import VOCABULARY, accepts, walk
from tests.fuzz.schemas import loads_unless_repeated
from tests.grammar import instances
from tests.grammar.schemas import ENFORCEABLE, INTEGER, NULL, REFUSED, STRING, closed, record
from tests.grammar.support import check_json, compiled, matches, over_bytes

WITH_TAGS = "guidance", "xgrammar"
MANNERS = "lenient", "any_order"
NEED_COMPARING = "set of few strings", "set of integers", "several keys"  # which no tag can do
READ = {
    "type": "object",
    "properties": {"path": STRING, "offset": INTEGER | {"minimum": 0}, "limit": INTEGER},
    "required": ["path"],
}


def call(schema, manner, name="f"):
    content = {"type": "json_schema", "json_schema": schema, manner: True}
    return {"type": "tag", "begin": f"<{name}>", "content": content, "end": "</>"}


def arguments(schema, manner="lenient", backend="guidance", **options):
    """A function that tells whether a text is allowed."""
    tag = {"format": call(schema, manner)}
    new = compiled(over_bytes(backend), VOCABULARY, "structural_tag", tag, **options)
    return lambda text: accepts(new(), f"<f>{text}</>")


@pytest.mark.parametrize("backend", WITH_TAGS)
@pytest.mark.parametrize("manner", MANNERS)
def test_valid_values_are_allowed_in_any_order_spacing_and_escape(backend, manner):
    rng = random.Random(0)
    for _ in range(40 if backend == "guidance" else 8):
        schema, draw = instances.record(rng)
        allows = arguments(schema, manner, backend)
        for _ in range(6):
            text = instances.spelled(draw(), rng, 40 if manner == "lenient" else 12)
            check_json(text, schema)
            assert allows(text), (schema, text)


@pytest.mark.parametrize("backend", WITH_TAGS)
def test_real_tokens_are_allowed_by_the_masks(load_backend, vocabulary, backend):
    tag = {"format": call(READ, "lenient")}
    new = compiled(load_backend(backend), vocabulary, "structural_tag", tag)
    for text in '{"limit": 5, "path": "a\\/b", "offset": 1}', '{\n  "p\\u0061th":"\\u00e9"\n}':
        assert matches(new, vocabulary.spell(f"<f>{text}</>".encode()))


@pytest.mark.parametrize("backend", WITH_TAGS)
@pytest.mark.parametrize("manner", MANNERS)
def test_what_is_plainly_wrong_is_still_masked(backend, manner):
    allows = arguments(READ, manner, backend)
    assert allows('{"limit":1,"offset":2,"path":""}')
    assert allows('{"other":1,"path":""}') == (manner == "lenient")
    wrong = ["{}", '{"limit":1}', '{"path":1}', '{"path":"","offset":-1}', '{"path":"",}']
    wrong += ['{"path":"","path":""}', r'{"path":"","l\u0069mit":"1"}', r'{"path":"\ud83d"}']
    assert [text for text in wrong if allows(text)] == []


@pytest.mark.parametrize("manner", MANNERS)
def test_no_walk_meets_a_dead_end(manner):
    rng, num_finished = random.Random(0), 0
    written = [s for case, s in ENFORCEABLE.items() if case not in NEED_COMPARING]
    for schema in [*written, *(instances.record(rng)[0] for _ in range(40))]:
        tag = {"format": {"type": "json_schema", "json_schema": schema, manner: True}}
        new = compiled(over_bytes("guidance"), VOCABULARY, "structural_tag", tag)
        for _ in range(3):
            if (text := walk(new(), rng)) is not None:  # it asserts that the mask is never empty
                num_finished += 1
                if loads_unless_repeated(text) is not NotImplemented and manner == "any_order":
                    check_json(text, schema)
    assert num_finished > 200


@pytest.mark.parametrize("backend", WITH_TAGS)
@pytest.mark.parametrize(
    "schema, value",
    [
        *((REFUSED[keyword], 2) for keyword in ("not", "if", "$dynamicRef", "$ref")),
        ({"type": "array", "uniqueItems": True, "contains": NULL}, [1, 2, None]),
        ({"type": "object", "minProperties": 2}, {"a": 1, "b": 2}),
        ({"oneOf": [INTEGER, {"type": "number"}]}, 0.5),
        (STRING | {"pattern": r"^(a)\1$"}, "aa"),
        (STRING | {"pattern": r"^\w\d$"}, "é٣"),
        (STRING | {"pattern": r"^\p{Greek}$", "maxLength": 2**40}, "λ"),
        (STRING | {"format": "date-time"}, "2024-01-01 10:00"),
        (STRING | {"nullable": True}, None),
        ({"type": "any", "required": True}, 1),
        ({"properties": {"a": "string"}, "additionalProperties": False}, {"a": "b"}),
        ({"type": "object", "enum": []}, {"a": 1}),
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_let_through(backend, schema, value):
    assert arguments(record(x=schema), backend=backend)(json.dumps({"x": value}))


def test_a_number_may_be_spelled_in_other_ways():
    share, count = {"type": "number", "exclusiveMinimum": 0, "maximum": 1}, {"enum": [100]}
    for schema, valid, invalid in [
        (share, ["1e-05", "1.000", "1E+0", "2.5e-1"], ["0", "1.1e0", "2e0", "-1e-5", "0e0"]),
        (INTEGER, ["-0", "3.0", "1e3", "2E+16"], ["1.5", "1e-1", "01"]),
        (count, ["100.0", "1e2", "1.0e+02"], ["1e3", "100.5"]),
    ]:
        assert list(filter(arguments(schema), valid + invalid)) == valid


def test_options_that_the_caller_gave_still_hold():
    assert not arguments(READ, whitespace="")('{"path": ""}')
    assert not arguments(READ, closed_objects=True)('{"path":"","other":1}')


@pytest.mark.parametrize("backend", WITH_TAGS)
def test_more_keys_than_can_be_tracked(backend):
    names = [f"k{number}" for number in range(70)]
    schema, value = closed(**dict.fromkeys(names, NULL)), dict.fromkeys(names)
    lenient, strict = (arguments(schema, manner, backend) for manner in MANNERS)
    assert lenient(json.dumps(dict.fromkeys(reversed(names))))
    assert not lenient(json.dumps(dict.fromkeys(names[1:])))
    assert strict(json.dumps(value)) and not strict(json.dumps(dict.fromkeys(names[:-1])))


def test_a_thousand_tools():
    tools = [call(record(**{f"a{n}": NULL, "b": STRING}), "lenient", f"f{n}") for n in range(1024)]
    tag = {"format": {"type": "triggered_tags", "triggers": ["<f"], "tags": tools}}
    new = compiled(over_bytes("guidance"), VOCABULARY, "structural_tag", tag)
    assert accepts(new(), 'So <f1023>{"b": "", "a1023": null}</>')
    assert not accepts(new(), 'So <f1023>{"b": "", "a0": null}</>')
