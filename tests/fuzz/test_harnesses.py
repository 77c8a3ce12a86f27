"""Each harness on a few seeded inputs, without atheris."""

import random
from collections import Counter
from importlib import import_module

import pytest

from tests.fuzz import HARNESSES
from tests.fuzz.choices import INPUT_BYTES, Choices

# How many inputs to try, and the least that must end with each word.
PLAN = {
    "tool_calls": (600, {"calls": 200, "content": 60}),
    "reasoning": (3000, {"answered": 200, "cut short": 400, "plain": 800}),
    "stop_strings": (3000, {"stopped": 400, "ran out": 1000}),
    "schemas": (300, {"written": 80, "refused": 60}),
    "grammars": (500, {"written": 250, "damaged": 15, "refused": 40}),
    "forced_calls": (500, {"called": 120, "refused": 30}),
    "templates": (60, {"derived": 15, "no parser": 5}),
}


@pytest.mark.parametrize("name", HARNESSES)
def test_seeded_inputs_pass_and_get_far(name):
    check, rng = import_module(f"tests.fuzz.{name}").check, random.Random(0)
    num_inputs, least = PLAN[name]
    words = Counter(check(Choices(rng.randbytes(INPUT_BYTES))) for _ in range(num_inputs))
    assert words >= Counter(least)
