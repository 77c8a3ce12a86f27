"""The scheduler against a simulated device, whose tokens are right only if its cache is."""

import random
from itertools import accumulate, chain

import pytest

from paceline.engine.scheduler import Scheduler
from paceline.messages import AdapterSpec, CacheGroup, EngineInfo, EngineRequest, SamplingSpec
from paceline.worker.protocol import StepResult

BLOCK, VOCAB, EOS = 4, 12, 0
ONE_GROUP = (CacheGroup(),)


def next_token(token_ids):
    return hash(tuple(token_ids)) % VOCAB


def chained(prefix, token_id):
    return hash((prefix, token_id))


def plain_run(request):
    token_ids = list(request.prompt_token_ids)
    for _ in range(request.sampling.max_tokens):
        token_ids.append(next_token(token_ids))
        if token_ids[-1] in request.sampling.eos_token_ids:
            break
    return token_ids[len(request.prompt_token_ids) :]


class Device:
    """A slot of its cache holds a hash of the prefix that it was computed from.

    With each plan it gets the blocks that the scheduler counted as held when it made that plan.
    Reading or writing any other block fails, even while its old contents are still there.
    """

    def __init__(self, groups):
        self.windows = [group.window for group in groups for _ in range(group.num_tables)]
        self.tokens, self.blocks, self.computed, self.cache = {}, {}, {}, {}

    def run(self, plan, held):
        self._held = held
        assert len({new.row for new in plan.new_rows}) == len(plan.new_rows)
        for new in plan.new_rows:
            self.tokens[new.row], self.computed[new.row] = new.token_ids, new.num_computed
        entries = [
            ((run.row, run.table, index), block)
            for run in plan.new_blocks
            for index, block in enumerate(run.blocks, run.index)
        ]
        assert len(dict(entries)) == len(entries)
        self.blocks.update(entries)
        work = [
            (row, self.computed[row], count, list(accumulate(self.tokens[row], chained)))
            for row, count in zip(plan.rows, plan.counts, strict=True)
        ]
        # Tables share memory, and a model runs them one after another, as it does layers.
        for table, window in enumerate(self.windows):
            # As in `Ops.attention`: only what a prefill stores is seen by others in the same step.
            for row, start, count, prefixes in work:
                if count > 1:
                    self._store(row, table, start, count, prefixes)
            for row, start, count, prefixes in work:
                first = max(start + 1 - window, 0) if window else 0
                stop = start + (count if count > 1 else 0)
                for at in range(first - first % BLOCK, stop, BLOCK):
                    owner, slots = self.cache.get(self._block(row, table, at), (table, []))
                    seen = slice(max(first - at, 0), stop - at)
                    assert slots[seen] == prefixes[at : at + BLOCK][seen]
                    assert owner == table or first == stop
            for row, start, count, prefixes in work:
                if count == 1:
                    self._store(row, table, start, count, prefixes)
        for row, start, count, _ in work:
            self.computed[row] = start + count
        return StepResult([self._draw(row) for row in plan.rows])

    def _block(self, row, table, position):
        block = self.blocks[row, table, position // BLOCK]
        assert block in self._held, f"block {block} is used after it was freed"
        return block

    def _slot(self, row, position):
        return self._block(row, 0, position), position % BLOCK

    def _store(self, row, table, start, count, prefixes):
        for at in range(start, start + count):
            block = self._block(row, table, at)
            if at % BLOCK == 0:
                self.cache[block] = table, [None] * BLOCK
            self.cache[block][1][at % BLOCK] = prefixes[at]

    def _draw(self, row):
        token = next_token(self.tokens[row][: self.computed[row]])
        if self.computed[row] == len(self.tokens[row]):
            self.tokens[row].append(token)
        return token


class Simulation:
    """Schedules a step ahead of what it records, as the engine does."""

    def __init__(
        self, blocks, seqs, budget, prefix_caching=True, by_priority=False, groups=ONE_GROUP
    ):
        # The longest sequence that the cache can run. With windows it is more than `blocks`.
        longest = max(
            length
            for length in range(1, 3 * blocks)
            if sum(g.num_tables * g.blocks_to_run(length, BLOCK, budget) for g in groups)
            <= blocks * sum(g.num_tables for g in groups)
        )
        self.info = EngineInfo(
            platform="simulated",
            device="",
            dtype="",
            max_model_len=longest * BLOCK,
            max_num_seqs=seqs,
            max_num_batched_tokens=budget,
            block_size=BLOCK,
            num_blocks=blocks,
            kv_cache_bytes=0,
            cache_groups=groups,
            num_adapter_slots=2,
        )
        self.scheduler = Scheduler(
            self.info, prefix_caching=prefix_caching, by_priority=by_priority
        )
        self.device, self.in_flight, self.held = Device(groups), None, []
        self.open, self.outputs, self.finished = {}, {}, []
        self.num_steps, self.first_info = 0, {}

    def add(self, name, prompt, max_tokens, eos=(), **fields):
        sampling = SamplingSpec(seed=0, max_tokens=max_tokens, eos_token_ids=eos)
        request = EngineRequest(
            request_id=name, prompt_token_ids=prompt, sampling=sampling, **fields
        )
        self.open[name], self.outputs[name] = request, []
        self.scheduler.add(request)

    def abort(self, name):
        self.scheduler.abort(name)
        request, output = self.open.pop(name), self.outputs[name]
        assert output == plain_run(request)[: len(output)]

    def step(self, is_late=lambda: False):
        """`is_late` says whether a sequence's grammar mask has yet to come."""
        for sequence in self.held:
            sequence.is_held = sequence.is_held and is_late()
        step = self.scheduler.schedule()
        if step is not None:
            assert sum(step.plan.counts) <= self.info.max_num_batched_tokens
            assert min(step.plan.counts) > 0 and len(set(step.plan.rows)) == len(step.plan.rows)
            assert max(step.plan.rows) < self.info.max_num_seqs
        pool = self.scheduler._cache._pool
        held = set(chain.from_iterable(pool._holders))
        assert (
            len(held) == pool.num_blocks - pool.num_free and max(held, default=0) < pool.num_blocks
        )
        launched = step and (step, self.device.run(step.plan, held))
        self.num_steps += 1
        for update in self.scheduler.record(*self.in_flight) if self.in_flight else []:
            name = update.request_id
            request = self.open[name]
            self.outputs[name] += update.token_ids
            self.first_info.setdefault(name, update.first)
            if update.finish_reason:
                assert self.outputs[name] == plain_run(request)
                self.finished.append(self.open.pop(name).request_id)
        for index, sequence in enumerate(step.sequences if step else []):
            if step.draws[index] and not sequence.closed and is_late():
                self.scheduler.withdraw(step, index)
                self.held.append(sequence)
        self.in_flight = launched
        stats = self.scheduler.stats()
        assert stats.num_running + stats.num_waiting == len(self.open)

    def steps_until(self, condition, each_step=lambda: None):
        for count in range(2000):
            if condition():
                return count
            each_step()
            self.step()
        pytest.fail(f"starved: {list(self.open)[:5]}")

    def drain(self):
        for _ in range(20_000):
            if not self.open and not self.in_flight:
                assert self.scheduler.stats().num_used_blocks == 0
                return
            self.step()
        pytest.fail(f"never finished: {list(self.open)}")


def random_request(rng, simulation, name, stems):
    room = min(simulation.info.max_model_len, 40)
    prompt = rng.choice(stems)[: rng.randint(1, room - 1)]
    if rng.random() < 0.5:
        prompt[rng.randrange(len(prompt))] = rng.randrange(VOCAB)
    if rng.random() < 0.3:  # a next turn, which can reuse generated blocks
        while len(prompt) < room - 1 and rng.random() < 0.9:
            prompt.append(next_token(prompt))
    max_tokens = rng.randint(1, room + 1 - len(prompt))
    eos, salt = rng.choice([(), (EOS,)]), rng.choice([None, None, "salt"])
    simulation.add(name, prompt, max_tokens, eos, priority=rng.randrange(3), cache_salt=salt)


def random_groups(rng):
    """A group that keeps everything comes first, if there is one."""
    windows = rng.choice([[None, 5], [None, 8], [None, 1], [6], [9], [None, 3, 12]])
    return tuple(CacheGroup(window, rng.randint(1, 3)) for window in windows)


def random_load(seed, by_priority, late_share=0, has_windows=False):
    """Yields the simulation after each step of arrivals and aborts that outrun it."""
    rng = random.Random(seed)
    sizes = rng.choice([3, 8, 14, 40]), rng.choice([1, 3, 8]), rng.choice([1, 2, 5, 16, 64])
    groups = random_groups(rng) if has_windows else ONE_GROUP
    simulation = Simulation(*sizes, rng.random() < 0.75, by_priority, groups)
    stems = [[rng.randrange(VOCAB) for _ in range(40)] for _ in range(3)]
    for tick in range(250):
        if rng.random() < 0.3:
            random_request(rng, simulation, str(tick), stems)
        if simulation.open and rng.random() < 0.08:
            simulation.abort(rng.choice(list(simulation.open)))
        simulation.step(lambda: rng.random() < late_share)
        yield simulation


@pytest.mark.parametrize("has_windows", [False, True])
@pytest.mark.parametrize(("by_priority", "late_share"), [(False, 0), (True, 0), (True, 0.2)])
def test_random_loads_give_the_plain_runs_tokens_and_lose_no_block(
    by_priority, late_share, has_windows
):
    preemptions = hits = 0
    for seed in range(50 if has_windows else 150):
        *_, simulation = random_load(seed, by_priority, late_share, has_windows)
        simulation.drain()
        stats = simulation.scheduler.stats()
        preemptions, hits = preemptions + stats.num_preemptions, hits + stats.prefix_cache_hits
        simulation.add("all blocks", [1] * simulation.info.max_model_len, 1)
        simulation.drain()
    assert preemptions > 100 and hits > 1000


@pytest.mark.parametrize("seed", range(60))
def test_later_arrivals_leave_the_oldest_request_half_of_each_step(seed):
    """Every request is the oldest in its turn, so none starves.

    If it is not running by then, it waits for those that passed it and are.
    """

    def steps_for(request):
        length = len(request.prompt_token_ids) + len(simulation.outputs[request.request_id])
        prefill_steps = -(-2 * length // simulation.info.max_num_batched_tokens)
        return prefill_steps + request.sampling.max_tokens

    oldest, patience = None, 0
    for simulation in random_load(seed, by_priority=False):
        request = next(iter(simulation.open.values()), None)
        if request is not None and request is not oldest:
            running = [sequence.request for sequence in simulation.scheduler._running]
            ahead = [] if request in running else running
            oldest, patience = request, steps_for(request) + sum(map(steps_for, ahead)) + 2
        patience -= 1
        assert request is None or patience >= 0


@pytest.mark.parametrize(("by_priority", "order"), [(False, "abcd"), (True, "cbda")])
def test_the_policy_orders_the_queue(by_priority, order):
    simulation = Simulation(8, 1, 16, by_priority=by_priority)
    for name, priority in zip("abcd", [5, 1, -1, 1], strict=True):
        simulation.add(name, [1, 2], 3, priority=priority)
    simulation.drain()
    assert "".join(simulation.finished) == order


def test_the_worst_priority_is_preempted_though_it_came_first():
    simulation = Simulation(5, 2, 16, by_priority=True)
    simulation.add("idle", [1] * 4, 12, priority=1)
    simulation.step()
    simulation.add("urgent", [2] * 4, 14, priority=0)
    simulation.drain()
    assert simulation.finished == ["urgent", "idle"]
    assert simulation.scheduler.stats().num_preemptions > 0


def prompt_of(length, seed):
    return random.Random(seed).choices(range(VOCAB), k=length)


@pytest.mark.parametrize(("length", "most_steps"), [(1, 2), (32, 2), (100, 5)])
def test_a_short_prompt_shares_steps_with_long_ones(length, most_steps):
    simulation = Simulation(400, 8, 64)
    simulation.add("long", prompt_of(600, 0), 1)
    simulation.add("next long", prompt_of(600, 1), 1)
    simulation.step()
    simulation.add("short", prompt_of(length, 2), 3)
    assert simulation.steps_until(lambda: simulation.outputs["short"]) <= most_steps
    assert simulation.steps_until(lambda: simulation.finished) == 2
    simulation.drain()
    assert simulation.finished == ["short", "long", "next long"]


def test_a_prompt_that_is_mostly_cached_counts_as_short():
    simulation = Simulation(400, 8, 64)
    simulation.add("first turn", prompt_of(500, 0), 1)
    simulation.drain()
    simulation.add("long", prompt_of(600, 1), 1)
    simulation.add("next turn", prompt_of(520, 0), 1)
    assert simulation.steps_until(lambda: simulation.outputs["next turn"]) == 2


def test_an_idle_device_starts_before_all_long_cached_prompts_are_admitted():
    simulation, system = Simulation(3000, 12, 9000), prompt_of(8200, 0)
    simulation.add("first", system, 1)
    simulation.drain()
    for number in range(12):
        simulation.add(str(number), system + prompt_of(5, number), 3)
    running = []
    for _ in range(2):
        simulation.step()
        running.append(simulation.scheduler.stats().num_running)
    assert running == [4, 12]
    simulation.drain()


def test_a_flood_of_short_prompts_starves_no_long_one():
    simulation = Simulation(130, 8, 32)
    for name in "abc":  # the cache holds one at a time
        simulation.add(name, prompt_of(320, name), 1)

    def flood():
        for _ in range(3):
            number = len(simulation.outputs)
            simulation.add(str(number), prompt_of(8, number), 4)

    steps = simulation.steps_until(lambda: {*"abc"} <= {*simulation.finished}, flood)
    assert steps <= 3 * (320 // 16 + 6) and len(simulation.finished) > 30


def test_equal_prompts_fill_every_step_and_finish_one_by_one():
    simulation = Simulation(400, 8, 48, prefix_caching=False)
    for name in "abcdefgh":
        simulation.add(name, prompt_of(120, name), 1)
    for name, tokens in zip("abcdefgh", range(120, 1000, 120), strict=True):
        simulation.steps_until(lambda name=name: name in simulation.finished)
        assert simulation.num_steps == -(-tokens // 48) + 1


@pytest.mark.parametrize("short_of", ["rows", "blocks", "tokens", "adapter slots"])
def test_a_better_priority_takes_a_running_ones_place(short_of):
    blocks, seqs = 30 if short_of == "blocks" else 400, 2 if short_of == "rows" else 8
    simulation = Simulation(blocks, seqs, 64, by_priority=True)

    def add(name, length, max_tokens, priority):
        adapter = AdapterSpec(name, "", "", "", "") if short_of == "adapter slots" else None
        simulation.add(
            name, prompt_of(length, name), max_tokens, priority=priority, adapter=adapter
        )

    add("middle", 30, 20, priority=1)
    add("worst", 900 if short_of == "tokens" else 30, 20, priority=2)
    simulation.step()
    add("urgent", 60, 1, priority=0)
    assert simulation.steps_until(lambda: simulation.finished) == 2
    assert simulation.scheduler.stats().num_preemptions == (short_of != "tokens")
    simulation.drain()
    assert simulation.finished == ["urgent", "middle", "worst"]


def test_nobody_is_displaced_by_an_equal_priority_or_in_vain():
    simulation = Simulation(20, 3, 64, by_priority=True)
    simulation.add("equal", prompt_of(48, 0), 8, priority=0)
    simulation.add("worse", prompt_of(4, 1), 4, priority=1)
    simulation.step()
    simulation.add("large", prompt_of(60, 2), 1, priority=0)
    simulation.drain()
    assert simulation.scheduler.stats().num_preemptions == 0


def test_a_trickle_of_urgent_requests_does_not_restart_a_prompt_for_ever():
    simulation = Simulation(100, 1, 16, prefix_caching=False, by_priority=True)
    simulation.add("long", prompt_of(160, 0), 3, priority=1)

    def trickle():
        if simulation.num_steps % 6 == 1:
            simulation.add(str(simulation.num_steps), [1], 1, priority=0)

    assert simulation.steps_until(lambda: "long" in simulation.finished, trickle) < 80


GEMMA_LIKE = CacheGroup(None, 1), CacheGroup(8, 5)


def test_windows_leave_room_for_more_long_sequences_and_as_many_short_ones():
    def most_running(groups, length):
        simulation, counts = Simulation(62, 64, 64, groups=groups), []
        for number in range(40 if length < 10 else 5):
            simulation.add(str(number), prompt_of(length, number), 3 if length < 10 else 20)
        simulation.steps_until(
            lambda: not simulation.open,
            lambda: counts.append(simulation.scheduler.stats().num_running),
        )
        return max(counts)

    assert most_running(GEMMA_LIKE, 200) >= 4 * most_running(ONE_GROUP, 200)
    assert most_running(GEMMA_LIKE, 5) == most_running(ONE_GROUP, 5) > 20


@pytest.mark.parametrize("groups", [GEMMA_LIKE, GEMMA_LIKE[1:]])
def test_blocks_that_a_window_freed_still_give_prefix_hits(groups):
    simulation, system = Simulation(200, 4, 16, groups=groups), prompt_of(40, 0)
    simulation.add("first", system + prompt_of(50, 1), 11)
    simulation.drain()
    simulation.add("same system prompt", system + prompt_of(50, 2), 1)
    simulation.add("next turn", system + prompt_of(50, 1) + simulation.outputs["first"] + [1], 1)
    simulation.drain()
    assert [first.num_cached_tokens for first in simulation.first_info.values()] == [0, 100, 40]


def test_the_simulated_device_notices_a_block_that_is_freed_too_soon():
    simulation = Simulation(40, 1, 16, groups=(CacheGroup(8),))
    simulation.device.windows = [8 + BLOCK]
    simulation.add("a", prompt_of(39, 0), 20)
    with pytest.raises(AssertionError, match="after it was freed"):
        simulation.drain()
