"""Offloading against a simulated device, with copies that take any time and an unreliable disk."""

import copy
import random
from collections import Counter, deque

import pytest
from msgspec.structs import replace

from paceline.config.drafter import Speculation
from paceline.engine.cache import offload as offloading
from paceline.engine.cache.offload import Offload
from paceline.engine.cache.tiered_pool import TieredPool
from paceline.engine.scheduler import Scheduler
from paceline.worker.protocol import KV_POOL, STATE_POOL
from tests.engine.test_scheduler import (
    BLOCK,
    EOS,
    ONE_GROUP,
    Simulation,
    prompt_of,
    random_groups,
)
from tests.engine.test_state_blocks import StateDevice
from tests.speculation.test_scheduling import DraftingDevice

GARBAGE = "garbage"


class Tiers:
    """Does each copy at the last moment, or at a random one before, and then checks its source.

    A block that a load is filling counts as not held, from the load's start until its report.
    """

    def __init__(self, run, rng, speed, failures):
        self.run, self.rng, self.speed, self.failures = run, rng, speed, failures
        self.host, self.disk = {}, {}
        self.copies, self.disk_jobs, self.ended = deque(), [], {}
        self.filling = {}  # by job: pools and blocks
        self.is_disk_stuck = False

    def start(self, transfers):
        if transfers is None:
            return
        if transfers.number == 0:
            self.work(1)
            self.filling.clear()
        for pool, on_device, on_host in transfers.saves:
            assert len(set(on_host)) == len(on_host)
            contents = [self._read(pool, block) for block in on_device]
            assert not any(pool == KV_POOL and None in one[0][1] for one in contents), "unwritten"
            self.copies.append((transfers.number, self._save, pool, on_device, on_host, contents))
        while any(number == transfers.awaited for number, *_ in self.copies):
            self._copy()
        for job, loads in transfers.loads.items():
            self.filling[job] = {(one.pool, block) for one in loads for block in one.on_device}
            self.copies.append((None, self._load, job, loads))
        saves = [one for one in self.copies if one[0] is not None]
        self.disk_jobs += [(job, *rest, saves[-1:]) for job, rest in transfers.store_jobs.items()]

    def work(self, speed):
        while self.copies and self.rng.random() < speed:
            self._copy()
        self.rng.shuffle(self.disk_jobs)
        for task in [] if self.is_disk_stuck else self.disk_jobs.copy():
            job, verb, entries, last_save = task
            is_ready = not any(one is save for one in self.copies for save in last_save)
            if is_ready and self.rng.random() < speed:
                self.disk_jobs.remove(task)
                self.ended[job] = [self._use_disk(verb, entry) for entry in entries]

    def take_outcomes(self):
        self.work(self.speed)
        ended, self.ended = self.ended, {}
        for job in ended:
            self.filling.pop(job, None)
        return ended

    def usable(self, number):
        held = {block for stripe in self.run.offload.pools[number]._holders for block in stripe}
        return held - {block for job in self.filling.values() for at, block in job if at == number}

    def _copy(self):
        _, do, *arguments = self.copies.popleft()
        do(*arguments)

    def _save(self, pool, on_device, on_host, contents):
        now = [self._read(pool, block) for block in on_device]
        assert now == contents, "overwritten while it was being saved"
        self.host.update({(pool, block): one for block, one in zip(on_host, now, strict=True)})

    def _load(self, job, loads):
        for pool, on_device, on_host in loads:
            for target, source in zip(on_device, on_host, strict=True):
                self._write(pool, target, copy.deepcopy(self.host[pool, source]))
        self.ended[job] = []

    def _use_disk(self, verb, entry):
        name, places = entry[:2], [(entry.pool, block) for block in entry.on_host]
        if self.rng.random() < self.failures:
            self.disk.pop(name, None)
        elif verb == "write":
            contents = [self.host[place] for place in places]
            assert self.disk.setdefault(name, contents) == contents or entry.pool == STATE_POOL
        if verb == "read":
            self.host.update(zip(places, self.disk.get(name, [GARBAGE] * len(places)), strict=True))
        return name in self.disk

    def _read(self, pool, block):
        if pool == STATE_POOL:
            return self.run.states._blocks[block].copy()
        table, slots = self.run.attention.cache[block]
        second = getattr(self.run.attention, "_second_cache", {}) if table == 0 else {}
        return (table, slots.copy()), [second.get((block, at)) for at in range(BLOCK)]

    def _write(self, pool, block, content):
        assert content != GARBAGE
        if pool == STATE_POOL:
            self.run.states._blocks[block] = content
            return
        self.run.attention.cache[block], second = content
        for at, entry in enumerate(second):
            getattr(self.run.attention, "_second_cache", {})[block, at] = entry


class Offloaded(Simulation):
    """Drives `Offload` as the engine does. `host` is in multiples of the device's cache."""

    def __init__(
        self,
        blocks=12,
        seqs=4,
        budget=16,
        groups=ONE_GROUP,
        *,
        host=8,
        store=False,
        spare_states=0,
        drafts=0,
        speed=0.5,
        failures=0,
        seed=0,
    ):
        super().__init__(blocks, seqs, budget, groups=groups)
        rng, states = random.Random(seed), spare_states and seqs + spare_states
        widths = [group.num_tables for group in groups]
        sizes = max(int(host * blocks * sum(widths)), 4 * max(widths)), max(int(host * states), 4)
        self.info = replace(
            self.info,
            num_state_blocks=states,
            host_blocks=sizes[: 1 + bool(states)],
            has_store=store,
        )
        self.tiers, speculation = Tiers(self, rng, speed, failures), None
        if drafts:
            speculation = Speculation(method="eagle", max_length=drafts, is_adaptive=False)
            self.device = DraftingDevice(rng, self.info.max_model_len, groups)
        self.attention = self.states = self.device
        if states:
            self.states = StateDevice(
                self.device, 1 + drafts, lambda: self.tiers.usable(STATE_POOL)
            )
        self.device, self.offload = self, Offload(self.info)
        self.scheduler = Scheduler(
            self.info,
            prefix_caching=True,
            by_priority=True,
            speculation=speculation,
            offload=self.offload,
        )

    def run(self, plan, held):
        self.tiers.start(self.offload.take_transfers(before_step=True))
        return self.states.run(plan, self.tiers.usable(KV_POOL))

    def step(self, is_late=lambda: False):
        self.offload.begin_step(self.tiers.take_outcomes())
        super().step(is_late)
        if not self.in_flight or not self.open:
            self.tiers.start(self.offload.take_transfers(before_step=False))

    def drain(self):
        for _ in range(20_000):
            if not (self.open or self.in_flight or self.offload.is_busy):
                break
            self.step()
        self.step()
        assert not self.open and not self.offload.is_busy
        for pool in self.offload.pools:
            assert pool.num_free == pool.num_blocks and pool.host.num_free == pool.host.num_blocks
            assert not (pool.loading or pool.writing or pool.num_writing)

    def hit(self, prompt, max_tokens=1):
        self.add(name := str(len(self.outputs)), prompt, max_tokens)
        self.drain()
        return self.first_info[name].num_cached_tokens


def random_traffic(seed):
    rng = random.Random(seed)
    seqs, drafts = rng.randint(1, 5), rng.choice([0, 0, 0, 1, 3])
    groups = rng.choice([ONE_GROUP, random_groups(rng)])
    if drafts and groups[0].window:  # a drafter's cache is in a group that keeps everything
        groups = ONE_GROUP
    run = Offloaded(
        *(rng.randint(8, 20), seqs, rng.randint(2 * seqs, 24), groups),
        host=rng.choice([0, 0.5, 1.5, 2, 8]),
        store=rng.random() < 0.6,
        spare_states=rng.choice([0, 0, 1, 4]),
        drafts=drafts,
        speed=rng.choice([0.2, 0.5, 0.95]),
        failures=rng.choice([0, 0.03, 0.3]),
        seed=seed,
    )
    pasts = [prompt_of(28, stem) for stem in range(5)]
    for number in range(40):
        prompt = [*rng.choice(pasts)[: rng.choice([28, rng.randint(0, 28)])], rng.randrange(3)]
        max_tokens = rng.randint(1, min(run.info.max_model_len, 44) + 1 - len(prompt))
        for sample in range(rng.choice([1, 1, 3])):
            eos, priority = (EOS,) * (number % 2), rng.randrange(3)
            run.add(f"{number}.{sample}", prompt, max_tokens, eos, priority=priority)
        for _ in range(rng.randrange(20)):
            run.step(lambda: rng.random() < 0.1)
        if run.open and rng.random() < 0.3:
            restoring = [one.request.request_id for one in run.offload.restores if not one.closed]
            run.abort(rng.choice(restoring or [*run.open]))
        if rng.random() < 0.1:
            run.scheduler.reset_prefix_cache()
        pasts.append(prompt + run.outputs[f"{number}.0"])
    run.drain()
    return run


def test_random_traffic_reads_no_wrong_block_and_loses_none():
    totals = Counter()
    for seed in range(50):
        run = random_traffic(seed)
        totals.update(run.offload.counts, preemptions=run.scheduler.stats().num_preemptions)
    assert min(totals.values()) > 100, totals


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("no step waits for a save", "overwritten while it was being saved"),
        ("a save comes before its step", "unwritten|overwritten|^\\d+$"),
        ("a load is not waited for", "used after it was freed|set\\("),
    ],
)
def test_the_simulated_device_notices(fault, complaint, monkeypatch):
    offer, note_saves, plan_load = TieredPool.offer, TieredPool.note_saves, Offload._plan_load

    def end_at_once(offload, restore):
        plan_load(offload, restore)
        for job in offload._next.loads.keys() & offload._endings.keys():
            offload._endings.pop(job)([])

    if fault == "no step waits for a save":
        monkeypatch.setattr(TieredPool, "note_saves", lambda *args: min(note_saves(*args), -1))
    elif fault == "a save comes before its step":
        monkeypatch.setattr(TieredPool, "offer", lambda pool, keys, **_: offer(pool, keys))
    else:
        monkeypatch.setattr(Offload, "_plan_load", end_at_once)
    with pytest.raises((AssertionError, KeyError), match=complaint):
        for seed in range(20):
            random_traffic(seed)


@pytest.mark.parametrize("kind", ["dense", "windowed", "hybrid"])
@pytest.mark.parametrize(("host", "store"), [(8, False), (0, True)])
def test_conversations_that_outgrow_the_cache_recompute_at_most_a_block(kind, host, store):
    groups = random_groups(random.Random(1)) if kind == "windowed" else ONE_GROUP
    run = Offloaded(
        16, 2, groups=groups, host=host, store=store, spare_states=2 * (kind == "hybrid")
    )
    histories = [[number] for number in range(6)]
    for turn in range(4):
        for history in histories:
            known = len(history)
            history += prompt_of(5, turn)
            assert known - run.hit(history.copy(), 7) <= BLOCK
            history += [*run.outputs.values()][-1]
    assert run.offload.num_restored_tokens > 6 * (12 + 24)


def test_host_memory_that_is_smaller_than_the_cache_adds_to_it():
    run, prompts = Offloaded(40, host=0.75), [prompt_of(17, number) for number in range(14)]
    assert not any(map(run.hit, prompts))
    assert run.hit(prompts[0]) == 16  # the device holds 9 of them, and host memory 7


def test_a_prefix_that_always_hits_on_the_device_stays_in_the_other_tiers():
    run, system = Offloaded(24, host=2, store=True), prompt_of(17, "system")
    for number in range(30):
        run.hit(system + prompt_of(16, number))
        if number == 10:
            run.tiers.disk.clear()
    for number in range(3):
        run.hit(prompt_of(33, number))
    assert run.hit(system) == 16 and run.offload.counts["read"] == 0 < run.offload.counts["load"]
    run.scheduler.reset_prefix_cache()
    assert run.hit(system) == 16


def test_others_run_during_a_restore_and_cannot_take_its_place():
    run, prompt = Offloaded(16, seqs=2), prompt_of(25, 0)
    for seed in range(4):
        run.hit(prompt_of(25, seed))
    run.tiers.speed = 0
    for name in ("restored", "same prompt"):
        run.add(name, prompt, 1)
    for name in "abc":
        run.add(name, prompt_of(3, name), 4)
    run.steps_until(lambda: "c" in run.finished)
    assert run.finished[-3:] == ["a", "b", "c"]  # one by one, since a row is kept
    run.tiers.speed = 1
    run.drain()
    assert run.first_info["restored"].num_cached_tokens == 24 and run.offload.counts["load"] == 6


def test_those_who_pass_a_restore_of_recurrent_state_do_not_crowd_it_out():
    run, prompt = Offloaded(200, seqs=11, spare_states=1), prompt_of(25, 0)
    for seed in range(20):
        run.hit(prompt_of(25, seed))
    run.tiers.speed = 0
    run.add("restored", prompt, 1)
    for number in range(11):
        run.add(f"other {number}", [number + 3] * 3, 40)
    run.steps_until(lambda: len(run.outputs["other 0"]) == 5)
    assert run.offload.restores
    run.tiers.speed = 1
    run.steps_until(lambda: len(run.finished) > 20)
    assert run.finished[20] == "restored" and run.first_info["restored"].num_cached_tokens == 24


@pytest.mark.parametrize("verb", ["find", "read"])
def test_requests_go_on_without_a_disk_that_hangs(verb, monkeypatch):
    run, prompt = Offloaded(store=True, speed=1), prompt_of(25, 0)
    run.hit(prompt)
    run.scheduler.reset_prefix_cache()
    monkeypatch.setattr(offloading, "_PATIENCE_S", 0)
    run.add("a", prompt, 3)
    run.steps_until(lambda: any(job[1] == verb for job in run.tiers.disk_jobs))
    run.tiers.is_disk_stuck = True
    run.steps_until(lambda: not run.open)
    assert run.first_info["a"].num_cached_tokens == 0
    run.tiers.is_disk_stuck = False
    run.drain()
    run.scheduler.reset_prefix_cache()
    assert run.hit(prompt) == 24
