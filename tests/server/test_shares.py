"""How memory is divided among several models."""

import random
from itertools import combinations

import pytest

from paceline.exceptions import ConfigError
from paceline.messages import MemoryNeed
from paceline.server.shares import Wish, divide


def wish(share, given=None, pinned=False, grows=True, devices=("cuda:0",)):
    return Wish(MemoryNeed(devices, share, 0.01, 0.92, grows, 4096), given, pinned)


def shares(total=None, **wishes):
    return [pytest.approx(claim.share, abs=2e-4) for claim in divide(wishes, total).values()]


def test_spare_memory_goes_to_the_models_that_can_use_it():
    assert shares(a=wish(0.4), e=wish(0.02, grows=False)) == [0.9, 0.02]
    assert shares(a=wish(0.2), b=wish(0.1), c=wish(0.1, given=0.32)) == [0.4, 0.2, 0.32]
    assert shares(a=wish(0.4), b=wish(0.4), c=wish(0.4)) == [0.46] * 3  # any two at a time
    assert shares(0.5, a=wish(0.4), b=wish(0.4)) == [0.5, 0.5]
    assert shares(a=wish(0.1), b=wish(0.1, devices=("cuda:1",))) == [0.92, 0.92]
    assert shares(p=wish(0.3, pinned=True), large=wish(1.0)) == [0.3, 0.62]
    assert shares(a=wish(None, given=0.1), b=wish(None)) == [0.92, 0.92]  # as on a TPU


def test_an_engine_gets_its_claim_less_its_process_unless_it_has_the_device_to_itself():
    claims = divide({"a": wish(0.4), "b": wish(0.4), "c": wish(0.1, given=0.7)}, None)
    assert [claim.engine_share for claim in claims.values()] == pytest.approx([0.45, 0.45, 0.7])
    assert divide({"a": wish(0.37)}, None)["a"].engine_share == pytest.approx(0.92, abs=2e-4)


def test_models_that_could_never_load_are_refused():
    with pytest.raises(ConfigError, match=r"0\.92 of cuda:0.*p 0\.5, q 0\.5"):
        shares(p=wish(0.5, pinned=True), q=wish(0.5, pinned=True))
    with pytest.raises(ConfigError, match=r"p 0\.5, a 0\.6"):
        shares(p=wish(0.5, pinned=True), a=wish(0.1, given=0.6))


def test_growth_never_parts_models_whose_needs_fit_together():
    draw = random.Random(0)
    for _ in range(200):
        needs = [draw.randint(1, 70) / 128 for _ in range(draw.randint(1, 5))]
        wishes = {str(i): wish(need, grows=draw.random() < 0.7) for i, need in enumerate(needs)}
        wishes["pinned"] = wish(1 / 8, pinned=True)
        claims = divide(wishes, None)
        pinned = claims.pop("pinned")
        for count in range(1, len(needs) + 1):
            for first, *rest in combinations(claims, count):
                fits = claims[first].fits_beside([pinned, *map(claims.get, rest)])
                assert fits == (1 / 8 + sum(needs[int(name)] for name in (first, *rest)) <= 0.92)
