"""The scheduler against a simulated device, whose tokens are right only if its media store is."""

import random

import pytest
from msgspec.structs import replace

from paceline.engine.scheduler import Scheduler
from paceline.messages import Media, MediaLimits
from tests.engine import test_scheduler
from tests.engine.test_scheduler import ONE_GROUP, VOCAB, Simulation, plain_run, random_groups

PAGE, PLACEHOLDER = 2, VOCAB


def with_content(token_ids, media):
    """The tokens, with what its item holds in each placeholder's place."""
    token_ids = list(token_ids)
    for item in media:
        token_ids[item.start : item.end] = [hash((item.digest, i)) for i in range(item.length)]
    return token_ids


@pytest.fixture(autouse=True)
def plain_runs_read_media(monkeypatch):
    def run(request):
        seen = with_content(request.prompt_token_ids, request.media)
        return plain_run(replace(request, prompt_token_ids=seen))

    monkeypatch.setattr(test_scheduler, "plain_run", run)


class MediaDevice:
    """The device behind it sees the items' content, so its cache differs from image to image."""

    def __init__(self, device, info):
        self._device, self._info = device, info
        self._store, self._pages, self._media, self.encoded = {}, {}, {}, []

    def run(self, plan, held):
        limits = self._info.media
        rows = sum(limits.context_rows or one.item.length for one in plan.encode)
        assert len(plan.encode) == 1 or rows <= self._info.max_num_batched_tokens
        for one in plan.encode:
            assert one.item.data and max(one.pages) < limits.num_pages
            assert len(one.pages) * PAGE >= (limits.context_rows or one.item.length)
            self._store |= {page: (one.item.digest, i) for i, page in enumerate(one.pages)}
            self.encoded.append(one.item.digest)
        for new in plan.new_rows:
            self._media[new.row] = new.media
            new.token_ids = with_content(new.token_ids, new.media)
        self._pages |= {(one.row, one.index): one.pages for one in plan.held_media}
        result = self._device.run(plan, held)
        for row, count in zip(plan.rows, plan.counts, strict=True):
            stop = self._device.computed[row]
            for index, item in enumerate(self._media[row]):
                assert not (limits.is_two_way and item.start < stop < item.end)
                if item.start < stop and (limits.context_rows or item.end > stop - count):
                    found = [self._store[page] for page in self._pages[row, index]]
                    assert found == [(item.digest, i) for i in range(len(found))]
        return result


def simulate(*sizes, pages=8, by_priority=False, groups=ONE_GROUP, caching=True, **settings):
    simulation = Simulation(*sizes, groups=groups)
    limits = MediaLimits(
        kinds=("image",), num_pages=pages, page_size=PAGE, max_length=0, max_frame_rows=0
    )
    simulation.info = info = replace(simulation.info, media=replace(limits, **settings))
    simulation.scheduler = Scheduler(info, prefix_caching=caching, by_priority=by_priority)
    simulation.device = MediaDevice(simulation.device, info)
    return simulation


def add(simulation, name, parts, max_tokens=2, **fields):
    """A part is a token, or an image's name, which has a letter for each of its tokens."""
    prompt, media = [], []
    for part in parts:
        if isinstance(part, str):
            media.append(Media("image", part.encode(), len(prompt), len(part), (), b"pixels"))
        prompt += [PLACEHOLDER] * len(part) if isinstance(part, str) else [part]
    simulation.add(name, prompt, max_tokens, media=tuple(media), **fields)


@pytest.mark.parametrize("settings", [{}, {"is_two_way": True}, {"context_rows": 3}])
def test_random_loads_read_the_right_rows_and_lose_no_page(settings):
    preemptions = hits = 0
    for seed in range(40):
        rng, has_context = random.Random(seed), "context_rows" in settings
        sizes = rng.choice([8, 14, 40]), rng.choice([1, 3, 8]), rng.choice([5, 16, 64])
        groups = random_groups(rng) if seed % 2 else ONE_GROUP
        longest = min(5, *(group.window or 5 for group in groups))
        options = {"pages": rng.choice([3, 5, 20]), "by_priority": seed % 3 == 0, "groups": groups}
        simulation = simulate(*sizes, **options, caching=seed % 5 > 0, **settings)
        for tick in range(150):
            if rng.random() < 0.3:
                images = [rng.choice("ab") * rng.randint(1, longest) for _ in range(3)]
                parts = [rng.choice([1, 1, 2, *images]) for _ in range(rng.randint(1, 4))]
                parts = [images[0], 1, 2, 3, 4] if has_context else [1, "cc", 2, *parts]
                add(simulation, str(tick), parts, rng.randint(1, 12), priority=rng.randrange(3))
            if simulation.open and rng.random() < 0.05:
                simulation.abort(rng.choice(list(simulation.open)))
            simulation.step(lambda rng=rng: rng.random() < 0.1)
        simulation.drain()
        pool, stats = simulation.scheduler._encoders._pool, simulation.scheduler.stats()
        assert pool.num_free == pool.num_blocks
        preemptions, hits = preemptions + stats.num_preemptions, hits + stats.prefix_cache_hits
    assert preemptions > 30 and hits > 300


def test_an_image_is_encoded_once_for_all_prompts_of_one_salt():
    simulation = simulate(40, 8, 16)
    for first in range(3):
        add(simulation, str(first), [first, "a" * 9, 1])
    simulation.drain()
    add(simulation, "later", [5, 5, "a" * 9, 1])
    simulation.drain()
    assert simulation.device.encoded == [b"a" * 9]
    add(simulation, "salted", [5, 5, "a" * 9, 1], cache_salt="salt")
    simulation.drain()
    assert len(simulation.device.encoded) == 2


def test_an_image_inside_a_prefix_hit_is_not_encoded_even_if_the_store_has_lost_it():
    simulation = simulate(40, 8, 16, pages=3)
    for name, image in enumerate(["aaaaaa", "bbbbbb", "aaaaaa"]):
        add(simulation, str(name), [1, image, 2, 3])
        simulation.drain()
    assert simulation.device.encoded == [b"aaaaaa", b"bbbbbb"]
    assert [simulation.first_info[name].num_cached_tokens for name in "012"] == [0, 0, 8]


def test_samples_share_a_prompt_whose_images_take_several_steps():
    simulation = simulate(40, 8, 16, pages=4)
    for sample in "abc":
        add(simulation, sample, [1, "a" * 6, "b" * 6, 2])
    simulation.drain()
    assert [simulation.first_info[name].num_cached_tokens for name in "abc"] == [0, 12, 12]


@pytest.mark.parametrize("before", [[], [1, 2, 3, 4]], ids=["first", "after a prefix hit"])
def test_steady_text_requests_do_not_starve_an_image_that_needs_a_whole_step(before):
    simulation = simulate(80, 8, 8, is_two_way=True)
    for tick in range(40):
        add(simulation, str(tick), [1, 2, 3, 4, 5], max_tokens=4)
        if tick == 3:
            add(simulation, "image", [*before, "a" * 8, 1])
        simulation.step()
    assert "image" in simulation.first_info
    simulation.drain()
