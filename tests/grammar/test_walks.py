"""After any tokens that the default backend allows, a reply can still end as valid JSON."""

import random
from collections import Counter

import pytest

from tests.fuzz.choices import INPUT_BYTES, Choices
from tests.fuzz.schemas import fits, make_schema
from tests.fuzz.walks import Walker
from tests.grammar.schemas import BOOLEAN, ENFORCEABLE, NULL


@pytest.fixture(scope="module")
def walker(load_backend, vocabulary):
    return Walker(load_backend("guidance"), vocabulary)


def test_every_walk_through_the_written_schemas_can_end(walker):
    for name, schema in ENFORCEABLE.items():
        for word, text in walker.outcomes(schema, random.Random(name), 6):
            assert word == "valid", (name, text)


def keyed_object(rng, depth=1):
    """Names, patterns and other keys compete for the same few keys."""

    def some(options):
        return rng.sample(options, rng.randrange(3))

    def value():
        return rng.choice([True, False, NULL, NULL, BOOLEAN, {"$ref": "#"}])

    patterns = ["^a$", "^b$", "^[ab]$", "^ab?$", "^c", "^[a-z]$", ".*"]
    keywords = [
        ("type", "object"),
        ("properties", {name: value() for name in some(["a", "b", "ab"])}),
        ("required", some(["a", "b", "ab"])),
        ("patternProperties", {pattern: value() for pattern in some(patterns)}),
        ("additionalProperties", rng.choice([False, False, True, NULL])),
    ]
    if depth and rng.random() < 0.4:
        keywords.append((rng.choice(["allOf", "anyOf"]), [keyed_object(rng, 0) for _ in "ab"]))
    return dict(rng.sample(keywords, len(keywords)))


def any_schema(rng):
    return make_schema(Choices(rng.randbytes(INPUT_BYTES)))


@pytest.mark.parametrize("make", [keyed_object, any_schema])
def test_every_walk_through_generated_schemas_can_end(walker, make):
    rng, counts = random.Random(0), Counter()
    for _ in range(200):
        schema = make(rng)
        if fits({}, schema) is not None:  # or the standard does not say what it means
            for word, text in walker.outcomes(schema, rng, 4):
                assert word in ("valid", "refused"), (word, schema, text)
                counts[word] += 1
    assert counts["valid"] > 200
