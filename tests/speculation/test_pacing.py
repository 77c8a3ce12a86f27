"""The draft length, on simulated hardware: the best one is known, and no clock is read."""

import random

import pytest

from paceline.speculation.pacing import MatchPacer, Pacer

MAX_LENGTH = 8
COSTS = {  # of a step, by draft length
    "idle compute": lambda k: 1 + 0.03 * k,
    "a costly drafter": lambda k: 1 + 0.35 * k,
    "a slower kind of step": lambda k: 1 + 0.4 * (k > 0) + 0.02 * k,
    "a knee": lambda k: max(1, (1 + k) / 4),
    "no compute to spare": lambda k: 1 + 1.05 * k,
}


def speed_up(pacer, acceptance, cost, steps=4000, num_seqs=1):
    """Times are noisy, and now and then a step stalls."""
    rng, tokens, seconds = random.Random(0), 0, 0.0
    for _ in range(steps):
        length = pacer.length(num_seqs)
        runs = [
            next((at for at in range(length) if rng.random() > acceptance), length)
            for _ in range(num_seqs)
        ]
        if length:
            pacer.note_drafts(sum(runs), sum(run < length for run in runs))
        measured = cost(length) * rng.uniform(0.97, 1.03) * (20 if rng.random() < 0.01 else 1)
        pacer.note_time(num_seqs, length, float(length > 0), measured)
        tokens, seconds = tokens + 1 + sum(runs) / num_seqs, seconds + cost(length)
    return tokens / seconds


def best_speed_up(acceptance, cost):
    return max(sum(acceptance**n for n in range(k + 1)) / cost(k) for k in range(MAX_LENGTH + 1))


@pytest.mark.parametrize("acceptance", [0, 0.2, 0.5, 0.8, 1])
@pytest.mark.parametrize("name", COSTS)
def test_it_comes_close_to_the_best_length_and_is_no_loss(name, acceptance):
    found = speed_up(Pacer(MAX_LENGTH), acceptance, COSTS[name])
    assert found > 0.93 * best_speed_up(acceptance, COSTS[name])
    assert found > 0.985


def test_it_starts_again_when_drafts_get_better():
    pacer, cost = Pacer(MAX_LENGTH), COSTS["a costly drafter"]
    speed_up(pacer, 0, cost, steps=3000)
    assert pacer.length(1) == 0
    speed_up(pacer, 0.95, cost, steps=1100)
    assert pacer.length(1) > 3


def test_each_load_has_its_own_length():
    pacer = Pacer(MAX_LENGTH)
    speed_up(pacer, 0.8, COSTS["idle compute"], steps=100)
    speed_up(pacer, 0.8, COSTS["no compute to spare"], steps=100, num_seqs=64)
    assert pacer.length(1) > 3 and pacer.length(64) == 0


def run_matches(acceptances, cost, steps=1500):
    """Sequences by their match. Returns the speed-up, and each one's mean length."""
    rng, pacer, tokens, seconds = random.Random(0), MatchPacer(), 0, 0.0
    checked = dict.fromkeys(acceptances, 0)
    for _ in range(steps):
        pacer.plan(len(acceptances), [*acceptances], MAX_LENGTH)
        lengths = {match: pacer.length(match) for match in acceptances}
        for match, length in lengths.items():
            draws = [rng.random() < acceptances[match] for _ in range(1 + length)]
            draws = draws if all(draws) else draws[: draws.index(False) + 1]
            pacer.note_draws(match, [True] * MAX_LENGTH, draws)
            tokens, checked[match] = tokens + len(draws), checked[match] + length
        elapsed = cost(sum(lengths.values()) / len(lengths))
        pacer.note_time(len(lengths), sum(lengths.values()), elapsed * rng.uniform(0.97, 1.03))
        seconds += elapsed
    return tokens / len(acceptances) / seconds, [total / steps for total in checked.values()]


@pytest.mark.parametrize("hardware", COSTS)
@pytest.mark.parametrize("acceptance", [0.02, 0.6, 0.95])
def test_lengths_by_match_come_near_the_best(hardware, acceptance):
    cost = COSTS[hardware]
    best = best_speed_up(acceptance, cost)
    assert run_matches({10: acceptance}, cost)[0] > (0.98 if best == 1 else 0.9) * best


def test_in_one_batch_a_good_match_gets_long_drafts_and_a_weak_one_next_to_none():
    _, (good, weak) = run_matches({48: 0.97, 2: 0.05}, lambda k: 1 + 0.2 * k)
    assert good > 7 and weak < 0.5
