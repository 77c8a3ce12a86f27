"""The scheduler against a simulated device that drafts, and checks both of its caches."""

import random

import pytest

from paceline.config.drafter import Speculation
from paceline.engine.scheduler import Scheduler
from paceline.messages import CacheGroup
from paceline.worker.protocol import StepResult
from tests.engine.test_scheduler import EOS, VOCAB, Device, Simulation, next_token


class DraftingDevice(Device):
    """Like an EAGLE head's, a slot of its second cache depends on the next token too."""

    def __init__(self, rng, max_len, groups):
        super().__init__(groups)
        self._rng, self._max_len, self._second_cache, self._num_drafts = rng, max_len, {}, {}

    def run(self, plan, held):
        for new in plan.new_rows:
            self._num_drafts[new.row] = 0
        for row, count in zip(plan.rows, plan.drafts, strict=True):
            assert count <= self._num_drafts[row]
            if row not in {new.row for new in plan.new_rows}:
                del self.tokens[row][len(self.tokens[row]) - self._num_drafts[row] + count :]
        super().run(plan, held)
        result, spans = StepResult([]), []
        for row, count, num_drafts in zip(plan.rows, plan.counts, plan.drafts, strict=True):
            start = self.computed[row] - count
            self._accept(row, num_drafts, result)
            spans.append((row, start))
            for at in range(start, self.computed[row]):
                self._second_cache[self._slot(row, at)] = self.tokens[row][: at + 2]
        for index, ((row, start), count) in enumerate(zip(spans, plan.proposals, strict=True)):
            for at in range(start):
                assert self._second_cache[self._slot(row, at)] == self.tokens[row][: at + 2]
            result.drafts[index] = self._propose(row, count)
        return result

    def _draw(self, row):
        """Left to `_accept`."""

    def _accept(self, row, num_drafts, result):
        tokens, first = self.tokens[row], self.computed[row] - num_drafts
        drawn = [next_token(tokens[: first + at]) for at in range(1 + num_drafts)]
        held = next((at for at in range(num_drafts) if drawn[at] != tokens[first + at]), num_drafts)
        if self.computed[row] == len(tokens):
            tokens[first:] = drawn[: held + 1]
        self.computed[row] = first + held
        result.last_lines.append(len(result.token_ids) + held)
        result.token_ids += drawn

    def _propose(self, row, count):
        tokens = self.tokens[row]
        for _ in range(count):
            is_right = self._rng.random() < 0.7
            tokens.append(next_token(tokens) if is_right else self._rng.randrange(VOCAB))
            assert len(tokens) <= self._max_len
            self._second_cache[self._slot(row, len(tokens) - 2)] = None
        self._num_drafts[row] = count
        return tokens[len(tokens) - count :]


def simulation(rng, length, **sizes):
    run = Simulation(**sizes)
    speculation = Speculation(method="eagle", max_length=length, is_adaptive=False)
    run.scheduler = Scheduler(
        run.info, prefix_caching=True, by_priority=True, speculation=speculation
    )
    run.device = DraftingDevice(rng, run.info.max_model_len, run.info.cache_groups)
    return run


@pytest.mark.parametrize("seed", range(90))
def test_random_traffic_gives_plain_outputs_and_frees_every_block(seed):
    rng = random.Random(seed)
    seqs = rng.randint(1, 5)
    sizes = {"blocks": rng.randint(8, 24), "seqs": seqs, "budget": rng.randint(2 * seqs, 24)}
    if seed >= 60:  # a drafter's cache is always in a group that keeps everything
        sizes["groups"] = CacheGroup(), CacheGroup(rng.randint(2, 9), rng.randint(1, 3))
    run = simulation(rng, rng.randint(1, 9), **sizes)
    pasts = [[rng.randrange(3) for _ in range(20)]]
    for number in range(40):
        prompt = [*rng.choice(pasts)[: rng.randint(0, 20)], rng.randrange(3)]
        max_tokens = rng.randint(1, min(run.info.max_model_len, 96) + 1 - len(prompt))
        run.add(str(number), prompt, max_tokens, (EOS,) * (number % 2), priority=rng.randrange(3))
        for _ in range(rng.randrange(12)):
            run.step(lambda: rng.random() < 0.1)
        if run.open and rng.random() < 0.1:
            run.abort(rng.choice(list(run.open)))
        pasts.append(prompt + run.outputs[str(number)])
    run.drain()
    stats = run.scheduler.stats()
    assert stats.num_used_blocks == 0 and stats.prefix_cache_hits > 0
    assert 0 < stats.num_accepted_tokens == sum(stats.accepted_by_position)


def test_a_step_is_launched_before_the_last_one_is_read():
    run = simulation(random.Random(0), 3, blocks=50, seqs=1, budget=16)
    run.add("a", [1, 2, 3], 150)
    run.step()
    for _ in range(25):
        run.step()
        assert run.in_flight[0].plan.counts == [4]


def test_drafts_leave_every_running_sequence_its_token():
    run = simulation(random.Random(0), 8, blocks=200, seqs=6, budget=13)
    for name in "abcdef":
        run.add(name, [ord(name) % VOCAB], 100)
    for _ in range(5):
        run.step()
    assert run.in_flight[0].plan.counts == [2] * 6
