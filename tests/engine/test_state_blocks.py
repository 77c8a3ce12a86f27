"""The scheduler against a simulated device with recurrent state, which cannot go back far."""

import random
from dataclasses import dataclass
from itertools import accumulate, chain

import pytest
from msgspec.structs import replace

from paceline.config.drafter import Speculation
from paceline.engine.scheduler import Scheduler
from tests.engine.test_scheduler import (
    BLOCK,
    EOS,
    ONE_GROUP,
    Simulation,
    chained,
    prompt_of,
    random_groups,
)
from tests.speculation.test_scheduling import DraftingDevice


class StateDevice:
    """A state block holds a hash of each prefix that it can be resumed from."""

    def __init__(self, device, tail, held_states):
        self._device, self.tail, self._held_states = device, tail, held_states
        self._places, self._blocks = {}, {}
        self.num_tokens = 0

    def run(self, plan, held):
        device = self._device
        self._places |= {move.row: (move.source, move.target) for move in plan.state_moves}
        assert {move.row for move in plan.state_moves} <= set(plan.rows)
        places = [self._places[row] for row in plan.rows]
        targets = [target for _, target in places]
        assert len(set(targets)) == len(targets)
        assert not {source for source, target in places if source != target} & set(targets)
        assert set(chain.from_iterable(places)) <= self._held_states()

        computed = device.computed | {new.row: new.num_computed for new in plan.new_rows}
        tokens = device.tokens | {new.row: new.token_ids for new in plan.new_rows}
        for row, count, (source, target) in zip(plan.rows, plan.counts, places, strict=True):
            start, end = computed[row], computed[row] + count
            prefixes = [None, *accumulate(tokens[row][:end], chained)]
            assert start == 0 or self._blocks[source].get(start) == prefixes[start], "wrong state"
            kept = range(max(start, end - self.tail), end + 1)
            self._blocks[target] = {position: prefixes[position] for position in kept}
            self._places[row] = target, target
        self.num_tokens += sum(plan.counts)
        return device.run(plan, held)


@dataclass
class Hybrid:
    blocks: int = 400
    seqs: int = 4
    budget: int = 64
    spare: int = 40
    drafts: int = 0
    groups: tuple = ONE_GROUP
    prefix_caching: bool = True

    def start(self, rng=None):
        run = Simulation(self.blocks, self.seqs, self.budget, groups=self.groups)
        run.info = replace(run.info, num_state_blocks=self.seqs + self.spare)
        speculation = None
        if self.drafts:
            speculation = Speculation(method="eagle", max_length=self.drafts, is_adaptive=False)
            rng = rng or random.Random(0)
            run.device = DraftingDevice(rng, run.info.max_model_len, self.groups)
        run.scheduler = Scheduler(
            run.info, prefix_caching=self.prefix_caching, by_priority=True, speculation=speculation
        )
        run.device = StateDevice(run.device, 1 + self.drafts, lambda: held_states(run))
        return run


def held_states(run):
    return {block for (block,) in run.scheduler._cache._states._pool._holders}


def cached_tokens(run, name, prompt, max_tokens=1):
    run.add(name, prompt, max_tokens)
    run.drain()
    return run.first_info[name].num_cached_tokens


def random_traffic(seed):
    rng = random.Random(seed)
    seqs, drafts = rng.randint(1, 5), rng.choice([0, 0, 1, 3, 9])
    groups = rng.choice([ONE_GROUP, ONE_GROUP, random_groups(rng)])
    if drafts and groups[0].window:  # a drafter's cache is in a group that keeps everything
        groups = ONE_GROUP
    spare = rng.choice([1, 2, 5, 40])
    sizes = rng.randint(8, 30), seqs, rng.randint(2 * seqs, 24), spare, drafts, groups
    run = Hybrid(*sizes, prefix_caching=rng.random() < 0.9).start(rng)
    pasts = [[rng.randrange(3) for _ in range(20)]]
    for number in range(40):
        prompt = [*rng.choice(pasts)[: rng.randint(0, 28)], rng.randrange(3)]
        max_tokens = rng.randint(1, min(run.info.max_model_len, 64) + 1 - len(prompt))
        for sample in range(rng.choice([1, 1, 3])):
            eos, priority = (EOS,) * (number % 2), rng.randrange(3)
            run.add(f"{number}.{sample}", prompt, max_tokens, eos, priority=priority)
        for _ in range(rng.randrange(24)):
            run.step(lambda: rng.random() < 0.1)
        if run.open and rng.random() < 0.2:
            run.abort(rng.choice(list(run.open)))
        pasts.append(prompt + run.outputs[f"{number}.0"])
    run.drain()
    run.step()
    return run


def test_late_masks_drafts_and_preemption_together_never_resume_a_wrong_state():
    preemptions = hits = accepted = 0
    for seed in range(60):
        run = random_traffic(seed)
        assert not held_states(run) and not run.scheduler._cache._states._promises
        stats = run.scheduler.stats()
        preemptions, hits = preemptions + stats.num_preemptions, hits + stats.prefix_cache_hits
        accepted += stats.num_accepted_tokens
    assert preemptions > 500 and hits > 5000 and accepted > 5000


def test_the_simulated_device_notices_a_state_that_has_gone_too_far():
    run = Hybrid(drafts=3).start()
    run.device.tail = 1
    run.add("a", prompt_of(9, 0), 40)
    with pytest.raises(AssertionError, match="wrong state"):
        run.drain()


@pytest.mark.parametrize("drafts", [0, 1, 3, 9])
def test_a_next_turn_recomputes_at_most_one_block(drafts):
    rng = random.Random(drafts)
    run, history = Hybrid(drafts=drafts).start(rng), []
    for turn in map(str, range(40)):
        prompt = history + prompt_of(rng.randint(1, 12), turn)
        eos = (EOS,) * (rng.random() < 0.5)
        run.add(turn, prompt, rng.randint(1, 30), eos)
        run.drain()
        assert len(history) - run.first_info[turn].num_cached_tokens <= BLOCK
        history = prompt + run.outputs[turn]


@pytest.mark.parametrize("length", range(40, 44))
def test_a_next_turn_hits_though_its_template_drops_the_start_of_the_reply(length):
    run, prompt = Hybrid().start(), prompt_of(length, 0)
    cached_tokens(run, "first", [*prompt, *[1] * 8], 30)
    assert length - cached_tokens(run, "next", [*prompt, *[2] * 20]) <= BLOCK


def test_a_shared_system_prompt_hits_from_its_third_use():
    run, system = Hybrid().start(), prompt_of(41, 0)
    hits = [cached_tokens(run, str(n), system + [n] * 30, 5) for n in range(4)]
    assert hits == [0, 0, 40, 40]


def test_requests_that_arrive_together_wait_for_one_snapshot():
    run, system = Hybrid(seqs=8, budget=512).start(), prompt_of(41, 0)
    for number in range(8):
        run.add(str(number), system + [number] * 30, 1)
    run.drain()
    assert run.device.num_tokens == 2 * 71 + 6 * 31


def test_the_samples_of_a_request_compute_its_prompt_once():
    run = Hybrid(seqs=8, spare=1).start()
    for number in range(8):
        run.add(str(number), prompt_of(101, 0), 1)
    run.drain()
    assert run.device.num_tokens == 101 + 7


def test_a_long_reply_crowds_out_no_other_conversation():
    run, other = Hybrid(seqs=1, spare=7).start(), prompt_of(30, 0)
    cached_tokens(run, "other", other)
    cached_tokens(run, "long", prompt_of(30, 1), 400)
    assert cached_tokens(run, "other again", [*other, 1]) == 28


def num_running(run):
    return run.scheduler.stats().num_running


@pytest.mark.parametrize(("shared", "expected"), [(0, 11), (16, 8)])
def test_only_requests_that_share_a_prefix_leave_a_third_to_snapshots(shared, expected):
    run, counts = Hybrid(seqs=11, spare=1).start(), []
    for number in range(30):
        run.add(str(number), prompt_of(shared, 0) + [number + 3] * 5, 20 + number)
    run.steps_until(lambda: not run.open, lambda: counts.append(num_running(run)))
    assert max(counts) == expected


def urgent_among(priorities):
    """A request that shares a prefix arrives when every row is taken."""
    run = Hybrid(seqs=11, spare=1).start()
    for number, priority in enumerate(priorities):
        run.add(str(number), [number + 3] * 5, 60, priority=priority)
    run.steps_until(lambda: all(run.outputs.values()))
    run.add("urgent", [3] * 9, 1, priority=0)
    run.steps_until(lambda: run.finished)
    return run


def test_an_urgent_request_displaces_only_one_and_that_one_soon_goes_on():
    run = urgent_among([1] * 11)
    assert run.finished == ["urgent"] and run.scheduler.stats().num_preemptions == 1
    assert run.steps_until(lambda: num_running(run) == 11) <= 2


def test_a_request_that_must_wait_for_its_equals_displaces_nobody():
    run = urgent_among([0] * 10 + [1])
    assert "urgent" not in run.finished and run.scheduler.stats().num_preemptions == 0
