"""A random Whisper beside transformers, through the engine."""

import json
import shutil

import numpy as np
import pytest
import torch

from paceline import LLM, SamplingParams
from paceline.exceptions import ConfigError, ModelLoadError, ValidationError
from tests.support.models import with_random_weights
from tests.support.parity import CPU_TOLERANCE, PLATFORMS

NAMES = "endoftext startoftranscript en de fr translate transcribe startoflm startofprev nospeech"
IDS = {name: 256 + i for i, name in enumerate([*NAMES.split(), "notimestamps", "first"])}
START, ROWS = IDS["startoftranscript"], 100  # a window is two seconds
HEADER = [START, IDS["de"], IDS["transcribe"]]
SMALL = {"block_size": 16, "num_gpu_blocks_override": 64, "max_num_seqs": 8}
SCENARIOS = {
    "plain": {"max_num_batched_tokens": 256},  # two clips are encoded at once
    "tiny chunks": {"max_num_batched_tokens": 7},
    "eager": {"enforce_eager": True},
    "pieces": {"compilation_config": {"cudagraph_mode": "PIECEWISE"}},
    "preemption": {"num_gpu_blocks_override": 12},  # one clip, and five blocks of text
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import tokenizers
    from transformers import AutoModelForSpeechSeq2Seq, WhisperConfig

    folder, end = tmp_path_factory.mktemp("whisper"), IDS["endoftext"]
    sizes = {"encoder_layers": 2, "decoder_layers": 3, "max_target_positions": 64}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "d_model": 128}
    sizes |= {"encoder_ffn_dim": 160, "decoder_ffn_dim": 96, "max_source_positions": ROWS}
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], end)
    ids["decoder_start_token_id"] = START
    config = WhisperConfig(vocab_size=IDS["first"] + ROWS + 1, **sizes, **ids)
    model = with_random_weights(config, AutoModelForSpeechSeq2Seq)
    for conv in (model.model.encoder.conv1, model.model.encoder.conv2):
        conv.weight.data /= conv.in_channels**0.5
    model.half().save_pretrained(folder)
    settings = ids | {"is_multilingual": True, "max_initial_timestamp_index": 9, "max_length": 64}
    settings |= {"suppress_tokens": [*range(0, 256, 3), *range(START, IDS["notimestamps"])]}
    settings |= {"begin_suppress_tokens": [end], "no_timestamps_token_id": IDS["notimestamps"]}
    (folder / "generation_config.json").write_text(json.dumps(settings))

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([f"<|{name}|>" for name in list(IDS)[:-1]])
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, platform="cpu", dtype="float32", **SMALL) as llm:
        yield llm


def sound(seed, seconds=1.7):
    rng, times = np.random.default_rng(seed), np.arange(int(seconds * 16_000)) / 16_000
    waves = (np.sin(rng.uniform(500, 30_000) * times ** rng.uniform(1, 2)) for _ in range(5))
    return (sum(waves) / 8).astype(np.float32)


def prompt(ids, samples):
    return {"prompt_token_ids": ids, "multi_modal_data": {"audio": (samples, 16_000)}}


@torch.no_grad()
def logprobs_of(network, samples, ids):
    from transformers import WhisperFeatureExtractor

    features = WhisperFeatureExtractor(chunk_length=2)(samples, sampling_rate=16_000)
    features = torch.tensor(np.array(features.input_features)).to(network.device, network.dtype)
    logits = network(features, decoder_input_ids=torch.tensor([ids], device=network.device)).logits
    return logits[0].float().log_softmax(-1).cpu()


def load(folder, dtype=torch.float32):
    from transformers import WhisperForConditionalGeneration

    return WhisperForConditionalGeneration.from_pretrained(folder, dtype=dtype)


def largest_error(network, cases, results):
    errors = []
    for (ids, samples), result in zip(cases, results, strict=True):
        assert result.prompt_token_ids == ids
        for output in result.outputs:
            truth = logprobs_of(network, samples, [*ids, *output.token_ids])[len(ids) - 1 : -1]
            for entries, row in zip(output.logprobs, truth, strict=True):
                errors += [abs(entry.logprob - row[token]) for token, entry in entries.items()]
    return max(errors)


def check(folder, platform, **options):
    earlier = [IDS["startofprev"], *range(40, 70)]
    # Equal tokens with different audio, and equal audio with different tokens.
    cases = [(earlier + HEADER, sound(0)), (earlier + HEADER, sound(1, 2))]
    cases += [([START], sound(1, 2)), ([*HEADER, IDS["notimestamps"]], sound(2, 0.3))]
    params = SamplingParams(n=2, seed=1, max_tokens=24, ignore_eos=True, logprobs=5)
    with LLM(folder, platform=platform, **SMALL | options) as llm:
        results = llm.generate([prompt(*case) for case in cases], params, use_tqdm=False)
        stats, is_narrow = llm.llm_engine.stats, llm.llm_engine.info.dtype != "float32"
    exact = load(folder)
    error, tolerance = largest_error(exact, cases, results), CPU_TOLERANCE
    if is_narrow and platform == "cuda":  # twice the error of transformers' own bfloat16
        narrow = load(folder, torch.bfloat16)
        both = (logprobs_of(one, *cases[0][::-1]) for one in (exact, narrow.to("cuda")))
        tolerance = 2 * torch.sub(*both).abs().max()
    print(f"largest error {error:.5f}, allowed {tolerance:.5f}")
    assert error <= tolerance
    assert {len(output.logprobs) for result in results for output in result.outputs} == {24}
    other = logprobs_of(exact, cases[1][1], cases[0][0]) - logprobs_of(exact, *cases[0][::-1])
    assert other.abs().max() > 3 * CPU_TOLERANCE, "the wrong audio would pass"
    return stats


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_logprobs_match_transformers(folder, platform, scenario):
    if platform == "reference" and scenario in ("eager", "pieces"):
        pytest.skip("it has no graphs")
    stats = check(folder, platform, **SCENARIOS[scenario])
    assert stats.prefix_cache_hits > 0
    assert (stats.num_preemptions > 0) == (scenario == "preemption")


def test_the_attention_of_pytorch(folder):
    check(folder, "cpu", attention_backend="TORCH_SDPA")


@pytest.mark.slow
def test_the_gpus_kernels_in_the_interpreter(folder, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the kernels run on the device itself")
    from paceline.platforms.reference import ReferencePlatform
    from tests.support.interpreter import InterpretedOps

    class Copying(InterpretedOps):
        def pack_linear(self, weight, *rest):  # a file's own memory is not aligned as a GPU's is
            return super().pack_linear(weight.clone(), *rest)

    monkeypatch.setattr(ReferencePlatform, "create_ops", lambda _, dtype, __: Copying(dtype))
    cases, params = [(HEADER, sound(0)), ([START], sound(1))], {"max_tokens": 3, "logprobs": 5}
    with LLM(folder, platform="reference", **SMALL) as llm:
        results = llm.generate([prompt(*case) for case in cases], SamplingParams(**params))
    assert largest_error(load(folder), cases, results) <= CPU_TOLERANCE


def test_offloading_leaves_the_audio_alone(folder):
    check(folder, "cpu", kv_offloading_size=0.01, **SCENARIOS["preemption"])


def test_timestamps_follow_the_rules_of_transformers(folder, llm):
    from transformers import WhisperFeatureExtractor

    network = load(folder)
    sounds, greedy = (
        [sound(seed) for seed in range(3)],
        SamplingParams(temperature=0, max_tokens=30),
    )
    results = llm.generate([prompt(HEADER, one) for one in sounds], greedy, use_tqdm=False)
    for samples, result in zip(sounds, results, strict=True):
        extract = WhisperFeatureExtractor(chunk_length=2)
        [expected] = network.generate(
            extract(samples, sampling_rate=16_000, return_tensors="pt").input_features,
            decoder_input_ids=torch.tensor([HEADER]),
            return_timestamps=True,
            force_unique_generate_call=True,
            max_new_tokens=30,
        )
        assert [*HEADER, *result.outputs[0].token_ids] == expected.tolist()


def test_prompt_logprobs_match_transformers(folder, llm):
    ids = [*HEADER, IDS["notimestamps"], 40, 41]
    [result] = llm.generate(prompt(ids, sound(5)), SamplingParams(prompt_logprobs=0, max_tokens=1))
    truth = logprobs_of(load(folder), sound(5), ids)
    for token, entries, row in zip(ids[1:], result.prompt_logprobs[1:], truth[:-1], strict=True):
        assert entries[token].logprob == pytest.approx(row[token].item(), abs=CPU_TOLERANCE)


def test_the_forms_of_a_prompt(llm):
    samples, start = sound(3), "<|startoftranscript|>"
    whole = np.round(samples * 2**31).astype(np.int32)
    forms = [
        {"prompt": start, "multi_modal_data": {"audio": (samples, 16_000)}},
        {"prompt": "", "multi_modal_data": {"audio": [(samples.tolist(), 16_000.0)]}},
        {"prompt_token_ids": [START], "multi_modal_data": {"audio": torch.from_numpy(samples)}},
        {"multi_modal_data": {"audio": (np.stack([whole, whole], 1), 16_000)}},
        {"multi_modal_data": {"audio": (np.stack([2 * samples, 0 * samples]), 16_000)}},
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (samples, 16_000)}},
            "decoder_prompt": start,
        },
    ]
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
    first, *others = (x.outputs[0] for x in llm.generate(forms, params, use_tqdm=False))
    assert first.token_ids[0] in (IDS["en"], IDS["de"], IDS["fr"])
    assert first.token_ids[1:3] == [IDS["transcribe"], IDS["notimestamps"]]
    for other in others:
        assert other.token_ids == first.token_ids
        assert other.cumulative_logprob == pytest.approx(first.cumulative_logprob, abs=0.01)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "needs multi_modal_data"),
        ({}, "needs multi_modal_data"),
        (sound(0), "needs multi_modal_data"),
        ({"image": sound(0)}, "the one key 'audio'"),
        ({"audio": [sound(0), sound(1)]}, "takes one recording"),
        ({"audio": (sound(0, 2.1), 16_000)}, "lasts 2.1 seconds, and a prompt takes 2"),
        ({"audio": (sound(0), 0)}, "rate"),
        ({"audio": (np.zeros(0), 16_000)}, "samples are floats"),
        ({"audio": "talk.wav"}, "samples are floats"),
        ({"audio": np.zeros((50, 50))}, "samples are floats"),
        ({"audio": np.array([0, np.nan])}, "NaN"),
    ],
)
def test_bad_audio_is_refused(llm, data, message):
    with pytest.raises(ValidationError, match=message):
        llm.generate({"prompt": "<|startoftranscript|>", "multi_modal_data": data})


def test_a_new_engine_has_the_same_room_for_audio_and_text(folder):
    with LLM(folder, platform="cpu", **SMALL | SCENARIOS["preemption"]) as llm:
        [first] = llm.collective_rpc(lambda worker: worker.info, read_only=True)
        llm.sleep(level=2)
        llm.wake_up()
        [second] = llm.collective_rpc(lambda worker: worker.info, read_only=True)
    assert (second.num_blocks, second.media) == (first.num_blocks, first.media)


def test_open_requests_survive_a_new_engine(llm):
    params = SamplingParams(seed=3, max_tokens=20, ignore_eos=True)
    [expected] = llm.generate(prompt(HEADER, sound(4)), params, use_tqdm=False)
    engine, outputs = llm.llm_engine, []
    engine.add_request("kept", prompt(HEADER, sound(4)), params)
    while len(outputs) < 5:
        outputs += engine.step()
    llm.sleep(mode="keep")
    llm.wake_up()
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert outputs[-1].outputs[0].token_ids == expected.outputs[0].token_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_lora": True}, "enable_lora is not supported for Whisper"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size is not supported for Whisper"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "for Whisper"),
        ({"skip_tokenizer_init": True}, "skip_tokenizer_init is not supported for Whisper"),
        ({"convert": "embed"}, "for Whisper"),
        ({"num_gpu_blocks_override": 10, "block_size": 16}, "Set max_model_len to 48 or less"),
    ],
)
def test_options_that_cannot_work_are_refused(folder, options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(folder, platform="cpu", **options)


def test_a_tokenizer_without_whispers_tokens_is_refused(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    path = copy / "tokenizer.json"
    path.write_text(path.read_text().replace("startofprev", "other"))
    with pytest.raises(ModelLoadError, match=r"has no <\|startofprev\|>"):
        LLM(copy, platform="cpu", **SMALL)
