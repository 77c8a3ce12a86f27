"""Every backend takes the schemas of Pydantic's ordinary types, and Pydantic takes the replies."""

import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import pathlib
import random
import uuid
from collections import deque
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest
from openai.lib._pydantic import to_strict_json_schema
from pydantic import BaseModel, ConfigDict, Field, create_model
from typing_extensions import TypedDict

from paceline.config.structured import BACKENDS
from tests.fuzz.matching import VOCABULARY, accepts, walk
from tests.fuzz.schemas import loads_unless_repeated
from tests.grammar.support import check_json, compiled, over_bytes


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class BlackCat(BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Literal["black"] = "black"


class WhiteCat(BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Literal["white"] = "white"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    barks: bool = True


class Tree(BaseModel):
    leaf: bool
    children: list["Tree"] = []


class Loose(BaseModel):
    model_config = ConfigDict(extra="allow")
    a: int = Field(alias="a-b")


class Point(NamedTuple):
    x: int
    y: bool = False


class Partial(TypedDict, total=False):
    a: int
    b: None


@dataclasses.dataclass
class Plain:
    colour: Colour = Colour.RED


def limited(kind, **limits):
    return Annotated[kind, Field(**limits)]


def decimal_as(digits, **limits):
    """As Pydantic 2.12 describes it. Its branch for numbers has no limit on digits."""
    text = {"type": "string", "pattern": "^(?!^[-+.]*$)[+-]?0*" + digits}
    schema = {"anyOf": [text] if limits else [{"type": "number"}, text]}
    return Annotated[limited(decimal.Decimal, **limits), pydantic.WithJsonSchema(schema)]


MONEY = r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
Cat = limited(BlackCat | WhiteCat, discriminator="colour")
# Each type, with a value that must be allowed.
TYPES = {
    "str": (str, '"a"'),
    "bytes": (bytes, '"a"'),
    "secret": (pydantic.SecretStr, '"a"'),
    "path": (pathlib.Path, '"/a"'),
    "optional": (int | None, "null"),
    "union": (int | str | list[bool], "[true]"),
    "positive": (pydantic.PositiveInt, "120"),
    "negative float": (pydantic.NegativeFloat, "-0.5"),
    "share": (limited(float, gt=0, lt=1), "0.25"),
    "multiple": (limited(int, multiple_of=5, ge=0), "1000005"),
    "half": (limited(float, multiple_of=0.5, le=10), "-2.5"),
    "length": (limited(str, min_length=1, max_length=3), '"ab"'),
    "pattern": (limited(str, pattern=r"^\S+ .+$", max_length=12), r'"a \"b"'),
    "decimal": (decimal_as(r"\d*\.?\d*$"), '"-12.50"'),
    "money": (decimal_as(MONEY, max_digits=5, decimal_places=2), '"123.45"'),
    "fraction": (fractions.Fraction, '"1/3"'),
    "date": (datetime.date, '"2024-02-29"'),
    "time": (datetime.time, '"10:00:00Z"'),
    "datetime": (pydantic.AwareDatetime, '"2024-01-01T10:00:00+01:00"'),
    "timedelta": (datetime.timedelta, '"P1DT2H"'),
    "uuid": (uuid.UUID, '"123e4567-e89b-12d3-a456-426614174000"'),
    "uuid4": (pydantic.UUID4, '"123e4567-e89b-42d3-a456-426614174000"'),
    "url": (pydantic.AnyUrl, '"mailto:a@b.org"'),
    "http url": (pydantic.HttpUrl, '"https://en.example.org:8080/a/b?c=%20#d"'),
    "ipv4": (ipaddress.IPv4Address, '"10.0.0.1"'),
    "ipv6": (ipaddress.IPv6Address, '"fe80::1"'),
    "any address": (pydantic.IPvAnyAddress, '"::1"'),
    "interface": (pydantic.IPvAnyInterface, '"10.0.0.1/8"'),
    "network": (pydantic.IPvAnyNetwork, '"10.1.0.0/16"'),
    "base64": (pydantic.Base64Bytes, '"YQ=="'),
    "enum": (Colour, '"red"'),
    "int enum": (Level, "2"),
    "literal": (Literal["a", 1, True, None], "true"),
    "list": (limited(list[Level], min_length=1, max_length=2), "[1,1]"),
    "deque": (deque[int], "[1]"),
    "tuple": (tuple[int, str], '[1,"a"]'),
    "empty tuple": (tuple[()], "[]"),
    "open tuple": (tuple[bool, ...], "[true,true]"),
    "named tuple": (Point, "[1]"),
    "set of enum": (set[Colour], '["red","blue"]'),
    "set of str": (set[str], '["a","ab"]'),
    "set of int": (limited(frozenset[int], min_length=2), "[1,10]"),
    "dict": (dict[str, int], '{"a":1,"b":2}'),
    "filled dict": (limited(dict[str, bool], min_length=2, max_length=3), '{"a":true,"b":true}'),
    "enum keys": (dict[Colour, int], '{"blue":1}'),
    "literal keys": (dict[Literal["a", "b"], int], '{"a":1,"b":2}'),
    "pattern keys": (dict[limited(str, pattern="^x[0-9]$"), int], '{"x1":1}'),
    "short keys": (dict[limited(str, max_length=2), int], '{"ab":1}'),
    "date keys": (dict[datetime.date, int], '{"2024-01-01":1}'),
    "any": (Any, '{"a":[1]}'),
    "json value": (pydantic.JsonValue, '[{"a":1}]'),
    "typed dict": (Partial, '{"b":null}'),
    "dataclass": (Plain, "{}"),
    "extra": (Loose, '{"a-b":1}'),
    "recursion": (Tree, '{"leaf":false,"children":[{"leaf":true}]}'),
    "tagged": (limited(BlackCat | Dog, discriminator="kind"), '{"kind":"puppy"}'),
    "nested tags": (
        limited(Cat | Dog | None, discriminator="kind"),
        '{"kind":"cat","colour":"white"}',
    ),
}


def replies(name, schema, seed):
    new_matcher = compiled(over_bytes(name), VOCABULARY, "json", schema)
    rng = random.Random(seed)
    texts = (walk(new_matcher(), rng, longest=400) for _ in range(6))
    return new_matcher, [t for t in texts if t and loads_unless_repeated(t) is not NotImplemented]


@pytest.mark.parametrize("name", BACKENDS)
def test_replies_validate(name):
    num_replies = 0
    for case, (kind, example) in TYPES.items():
        model = create_model("Model", x=(kind, ...))
        new_matcher, texts = replies(name, schema := model.model_json_schema(), case)
        assert accepts(new_matcher(), f'{{"x":{example}}}'), case
        for text in texts:
            check_json(text, schema)
            model.model_validate_json(text)
        num_replies += len(texts)
    assert num_replies > 4 * len(TYPES)


def test_the_openai_sdks_strict_schemas():
    num_replies = 0
    for case, (kind, _) in TYPES.items():
        model = create_model("Model", x=(kind, Field(None, description="Beside a $ref.")))
        for text in replies("guidance", to_strict_json_schema(model), case)[1]:
            model.model_validate_json(text)
            num_replies += 1
    assert num_replies > 4 * len(TYPES)
