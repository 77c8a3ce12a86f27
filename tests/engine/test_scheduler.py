"""The scheduler against a simulated device, whose tokens are right only if its cache is."""

import random

import pytest

from paceline.engine.scheduler import Scheduler
from paceline.messages import EngineInfo, EngineRequest, SamplingSpec
from paceline.worker.protocol import StepResult

BLOCK, VOCAB, EOS = 4, 12, 0


def next_token(token_ids):
    return hash(tuple(token_ids)) % VOCAB


def plain_run(request):
    token_ids = list(request.prompt_token_ids)
    for _ in range(request.sampling.max_tokens):
        token_ids.append(next_token(token_ids))
        if token_ids[-1] in request.sampling.eos_token_ids:
            break
    return token_ids[len(request.prompt_token_ids) :]


class Device:
    """A slot of its cache holds the prefix that it was computed from."""

    def __init__(self):
        self.tokens, self.blocks, self.computed, self.cache = {}, {}, {}, {}

    def run(self, plan):
        for new in plan.new_rows:
            self.tokens[new.row], self.blocks[new.row] = new.token_ids, new.blocks
            self.computed[new.row] = new.num_computed
        for row, index, block in plan.new_blocks:
            assert index == len(self.blocks[row])
            self.blocks[row].append(block)
        work = list(zip(plan.rows, plan.counts, strict=True))
        # As in `Ops.attention`: only what a prefill stores is seen by others in the same step.
        for row, count in work:
            if count > 1:
                self._store(row, count)
        for row, count in work:
            for at in range(self.computed[row] - (count if count > 1 else 0)):
                assert self.cache[self._slot(row, at)] == self.tokens[row][: at + 1]
        for row, count in work:
            if count == 1:
                self._store(row, count)
        return StepResult([self._draw(row) for row in plan.rows])

    def _slot(self, row, position):
        return self.blocks[row][position // BLOCK], position % BLOCK

    def _store(self, row, count):
        for at in range(self.computed[row], self.computed[row] + count):
            assert at < len(self.tokens[row])
            self.cache[self._slot(row, at)] = self.tokens[row][: at + 1]
        self.computed[row] += count

    def _draw(self, row):
        token = next_token(self.tokens[row][: self.computed[row]])
        if self.computed[row] == len(self.tokens[row]):
            self.tokens[row].append(token)
        return token


class Simulation:
    """Schedules a step ahead of what it records, as the engine does."""

    def __init__(self, blocks, seqs, budget, prefix_caching=True, by_priority=False):
        self.info = EngineInfo(
            platform="simulated",
            device="",
            dtype="",
            max_model_len=blocks * BLOCK,
            max_num_seqs=seqs,
            max_num_batched_tokens=budget,
            block_size=BLOCK,
            num_blocks=blocks,
            kv_cache_bytes=0,
        )
        self.scheduler = Scheduler(
            self.info, prefix_caching=prefix_caching, by_priority=by_priority
        )
        self.device, self.in_flight, self.held = Device(), None, []
        self.open, self.outputs, self.finished = {}, {}, []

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
        launched = step and (step, self.device.run(step.plan))
        for update in self.scheduler.record(*self.in_flight) if self.in_flight else []:
            name = update.request_id
            request = self.open[name]
            self.outputs[name] += update.token_ids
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


def random_load(seed, by_priority, late_share=0):
    """Yields the simulation after each step of arrivals and aborts that outrun it."""
    rng = random.Random(seed)
    sizes = rng.choice([3, 8, 14, 40]), rng.choice([1, 3, 8]), rng.choice([1, 2, 5, 16, 64])
    simulation = Simulation(*sizes, rng.random() < 0.75, by_priority)
    stems = [[rng.randrange(VOCAB) for _ in range(40)] for _ in range(3)]
    for tick in range(250):
        if rng.random() < 0.3:
            random_request(rng, simulation, str(tick), stems)
        if simulation.open and rng.random() < 0.08:
            simulation.abort(rng.choice(list(simulation.open)))
        simulation.step(lambda: rng.random() < late_share)
        yield simulation


@pytest.mark.parametrize(("by_priority", "late_share"), [(False, 0), (True, 0), (True, 0.2)])
def test_random_loads_give_the_plain_runs_tokens_and_lose_no_block(by_priority, late_share):
    preemptions = hits = 0
    for seed in range(150):
        *_, simulation = random_load(seed, by_priority, late_share)
        simulation.drain()
        stats = simulation.scheduler.stats()
        preemptions, hits = preemptions + stats.num_preemptions, hits + stats.prefix_cache_hits
        simulation.add("all blocks", [1] * simulation.info.max_model_len, 1)
        simulation.drain()
    assert preemptions > 100 and hits > 1000


@pytest.mark.parametrize("seed", range(60))
def test_later_arrivals_never_hold_up_the_oldest_request(seed):
    """Every request is the oldest in its turn, so none starves."""
    oldest, patience = None, 0
    for simulation in random_load(seed, by_priority=False):
        request = next(iter(simulation.open.values()), None)
        if request is not None and request is not oldest:
            length = len(request.prompt_token_ids) + len(simulation.outputs[request.request_id])
            prefill_steps = -(-length // simulation.info.max_num_batched_tokens)
            oldest, patience = request, prefill_steps + request.sampling.max_tokens + 2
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
