"""Beam search against one that is written plainly over transformers, and the helpers of `LLM`."""

import gzip

import pytest

from paceline import LLM
from paceline.exceptions import ValidationError
from paceline.sampling_params import BeamSearchParams
from paceline.v1.metrics.reader import Counter, Histogram
from tests.support.models import logits_of, write_tiny_model
from tests.support.tokenizers import write_tiny_tokenizer

PROMPTS = [[5, 6, 7], [9] * 10]
CONTEXT = 14


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("beams"), "llama")
    write_tiny_tokenizer(folder)
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(20, 60))}}}')
    return folder


@pytest.fixture(scope="module")
def tiny(model):
    options = {"dtype": "float32", "kv_cache_memory_bytes": "8M", "disable_log_stats": False}
    options["profiler_config"] = {"profiler": "torch", "torch_profiler_dir": str(model / "traces")}
    with LLM(model, platform="cpu", max_model_len=CONTEXT, **options) as llm:
        yield llm


def search_plainly(model, prompt, ends, width, max_tokens, penalty):
    beams, ended = [(0.0, [])], []
    for _ in range(min(max_tokens, CONTEXT - len(prompt))):
        grown = []
        for total, tokens in beams:
            top = logits_of(model, prompt + tokens)[-1].log_softmax(-1).topk(2 * width)
            pairs = zip(top.values.tolist(), top.indices.tolist(), strict=True)
            grown += [(total + logprob, [*tokens, token]) for logprob, token in pairs]
        ended += [beam for beam in grown if beam[1][-1] in ends]
        beams = sorted((beam for beam in grown if beam[1][-1] not in ends), reverse=True)[:width]
    return sorted(ended + beams, key=lambda beam: -beam[0] / len(beam[1]) ** penalty)[:width]


@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_the_best_beams_are_found(tiny, model, penalty):
    params = BeamSearchParams(3, 6, length_penalty=penalty, include_stop_str_in_output=True)
    outputs = tiny.beam_search([{"prompt_token_ids": ids} for ids in PROMPTS], params)
    ends = tiny.llm_engine._text.eos_token_ids
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        totals, tokens = zip(*search_plainly(model, prompt, ends, 3, 6, penalty), strict=True)
        assert [beam.tokens for beam in output.sequences] == [prompt + one for one in tokens]
        assert [beam.cum_logprob for beam in output.sequences] == pytest.approx(totals, abs=1e-3)
    reasons = {beam.finish_reason for output in outputs for beam in output.sequences}
    assert ("length" if penalty else "stop") in reasons


def test_too_many_beams_are_refused(tiny):
    with pytest.raises(ValidationError, match="beam_width must be at most 10"):
        tiny.beam_search("a", BeamSearchParams(11, 2))


def test_metrics_and_the_model_config(tiny):
    before = {metric.name: metric for metric in tiny.get_metrics()}
    tiny.generate(PROMPTS, use_tqdm=False)
    after = {metric.name: metric for metric in tiny.get_metrics()}
    tokens, lengths = after["vllm:prompt_tokens"], after["vllm:request_prompt_tokens"]
    assert isinstance(tokens, Counter) and tokens.value == before[tokens.name].value + 13
    assert isinstance(lengths, Histogram) and lengths.count == before[lengths.name].count + 2
    config = tiny.model_config
    assert (config.max_model_len, config.hf_config.model_type) == (CONTEXT, "llama")
    assert str(config.dtype) == "torch.float32"


def test_a_profile_shows_the_steps(tiny, model):
    tiny.start_profile()
    tiny.generate(PROMPTS, use_tqdm=False)
    tiny.stop_profile()
    [trace] = (model / "traces").iterdir()
    assert b"runner.py" in gzip.decompress(trace.read_bytes())
