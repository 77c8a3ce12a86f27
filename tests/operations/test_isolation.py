"""A NaN or an exception that belongs to one request, with the engine in the caller's process."""

import math
import random
import signal

import pytest
from safetensors.torch import load_file, save_file

from paceline import LLM, SamplingParams
from paceline.engine.core import Engine
from paceline.exceptions import PacelineError
from paceline.requests.sample import Sample
from paceline.server.errors import as_api_error
from paceline.worker.worker import Worker
from tests.operations import faults
from tests.operations.support import SMALL, random_prompt
from tests.support.models import write_tiny_model
from tests.support.parity import FAST_PLATFORMS

CURSED = 950  # a token that `random_prompt` never gives
PARAMS = SamplingParams(
    seed=0, max_tokens=30, ignore_eos=True, logprobs=2, logit_bias={CURSED: -99}
)
PROMPTS = [random_prompt(n, 3 + 7 * n) for n in range(12)]


def cursed(seed, length):
    return {"prompt_token_ids": [CURSED, *random_prompt(seed, length)["prompt_token_ids"]]}


def run(llm, prompts):
    return [result.outputs[0] for result in llm.generate(prompts, PARAMS, use_tqdm=False)]


@pytest.mark.parametrize("platform", FAST_PLATFORMS)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_nan_stays_out_of_its_batch_and_of_the_blocks_that_it_leaves(tmp_path, family, platform):
    experts = {"num_local_experts": 4, "intermediate_size": 96} if family == "mixtral" else {}
    file = write_tiny_model(tmp_path, family, **experts) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.embed_tokens.weight"][CURSED] = math.nan
    save_file(tensors, file)
    options = SMALL | {"num_gpu_blocks_override": 24, "max_model_len": 256, "deterministic": True}
    with LLM(tmp_path, platform=platform, skip_tokenizer_init=True, **options) as llm:
        expected = run(llm, PROMPTS)
        assert {output.finish_reason for output in expected} == {"length"}
        run(llm, [cursed(n, 127) for n in range(3)])  # fills every block
        mixed = [p for n, prompt in enumerate(PROMPTS) for p in (prompt, cursed(n, 9 * n))]
        outputs = run(llm, mixed)
    assert outputs[::2] == expected
    assert all(o.finish_reason == "error" and "NaN" in o.stop_reason for o in outputs[1::2])


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, platform="cpu", **SMALL) as llm:
        yield llm


def before_each_step(monkeypatch, action):
    forward = Worker.forward
    monkeypatch.setattr(Worker, "forward", lambda self, plan: (action(plan), forward(self, plan)))


@pytest.mark.parametrize("seed", range(8))
def test_an_exception_in_a_step_fails_only_the_requests_that_raise_it(llm, monkeypatch, seed):
    rng, expected, lengths = random.Random(seed), run(llm, PROMPTS), {}
    fatal_length = rng.randrange(1, 35)

    def check(plan):
        for new in plan.new_rows:
            lengths[new.row] = new.num_computed if new.token_ids[0] == CURSED else -math.inf
        for row, count in zip(plan.rows, plan.counts, strict=True):
            lengths[row] += count
            if lengths[row] >= fatal_length:
                raise IndexError("on cue")

    before_each_step(monkeypatch, check)
    prompts = PROMPTS + [cursed(n, 9) for n in range(1 + seed % 3)]
    order = rng.sample(range(len(prompts)), len(prompts))
    outputs = dict(zip(order, run(llm, [prompts[n] for n in order]), strict=True))
    assert [outputs.pop(n) for n in range(len(PROMPTS))] == expected
    assert all(o.finish_reason == "error" and "on cue" in o.stop_reason for o in outputs.values())
    assert llm.llm_engine.stats.num_used_blocks == 0


def test_an_exception_in_every_step_reaches_the_caller(llm, monkeypatch):
    expected = run(llm, PROMPTS)
    with monkeypatch.context() as patch:
        before_each_step(patch, lambda plan: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(llm, PROMPTS * 3)
    assert run(llm, PROMPTS) == expected


def test_an_exception_from_a_signal_handler_reaches_the_caller(llm, monkeypatch):
    calls = []

    def time_is_up(*_):
        calls.append(None)
        raise TimeoutError

    before_each_step(monkeypatch, lambda plan: signal.raise_signal(signal.SIGUSR1))
    previous = signal.signal(signal.SIGUSR1, time_is_up)
    try:
        with pytest.raises(TimeoutError):
            run(llm, PROMPTS)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert len(calls) == 1


def test_an_exception_in_making_one_output_fails_that_request(llm, monkeypatch):
    expected, add = run(llm, PROMPTS), Sample.add

    def faulty(sample, update):
        if sample.sequence.prompt_token_ids[0] == CURSED and sample.token_ids:
            raise UnicodeError("on cue")
        add(sample, update)

    monkeypatch.setattr(Sample, "add", faulty)
    failed, *others = run(llm, [cursed(0, 5), *PROMPTS])
    assert others == expected and failed.finish_reason == "error"
    assert llm.llm_engine.stats.num_used_blocks == 0


def test_a_prompt_to_embed_that_keeps_failing_the_engine_is_not_worth_a_retry(model, monkeypatch):
    with LLM(model, platform="cpu", convert="embed", **SMALL) as llm:
        with monkeypatch.context() as patch, pytest.raises(PacelineError, match="each time") as got:
            patch.setattr(Engine, "step", faults.fail)
            llm.embed("Hi", use_tqdm=False)
        assert as_api_error(got.value).status == 400
        assert llm.embed("Ho", use_tqdm=False)[0].outputs.embedding
