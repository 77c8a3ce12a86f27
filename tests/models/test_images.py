"""Every tower against transformers, with two images of different sizes that chunks cut."""

import functools
import json
import shutil
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import LLM, SamplingParams
from paceline.config import EngineArgs
from paceline.lora.request import LoRARequest
from paceline.models.layers import Linear
from paceline.platforms.base import Feature
from paceline.platforms.cpu import CpuPlatform
from paceline.requests.adapters import AdapterFinder
from tests.support import images
from tests.support.adapters import write_adapter
from tests.support.images import CASES, check, generate, prompts_for

GPU = pytest.mark.gpu


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda case: images.write_model(tmp_path_factory.mktemp("model"), case))


@contextmanager
def running(*args, **options):
    engine = images.start(*args, **options)
    try:
        yield engine
    finally:
        engine.shutdown()


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("case", CASES)
def test_a_family_reads_images_as_transformers_does(model_of, case, platform):
    model, prompts = model_of(case), prompts_for(case)
    if (case, platform) == ("qwen2_5_vl", "cuda"):
        prompts.pop()  # its video, whose positions transformers 5.17 reckons in another way
    with running(model, platform) as engine:
        assert engine.info.media, engine.info.why_no_media
        assert engine.info.plain_ops == []
        scored, cached = generate(engine, prompts, prompt_logprobs=5), generate(engine, prompts)
    assert cached[0][2] >= 48
    check(model, prompts * 2, scored + cached, "cuda" if platform == "cuda" else None)


def test_qwen2_5_vls_published_config(model_of, tmp_path):
    """It has no text_config, and names its rotation "mrope"."""
    model, prompts = model_of("qwen2_5_vl"), prompts_for("qwen2_5_vl")[:1]
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    config = json.loads((model / "config.json").read_text())
    config = config.pop("text_config") | config
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope["rope_theta"]
    config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with running(tmp_path) as engine:
        check(model, prompts, generate(engine, prompts))


DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "adaptive": False}
SCENARIOS = {
    "the reference": ("qwen2_5_vl", {"platform": "reference"}),
    "long steps": ("qwen2_5_vl", {"max_num_batched_tokens": 256}),
    "PyTorch's attention": ("gemma3", {"attention_backend": "TORCH_SDPA"}),
    "graphs in pieces": ("qwen3_vl", {"compilation_config": {"cudagraph_mode": "PIECEWISE"}}),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_other_ways_to_run_a_step(model_of, scenario):
    case, options = SCENARIOS[scenario]
    model, prompts = model_of(case), prompts_for(case)
    with running(model, **options) as engine:
        check(model, prompts, generate(engine, prompts))


def test_images_survive_preemption(model_of):
    model, prompts = model_of("qwen3_vl"), prompts_for("qwen3_vl")[:2]
    with running(model, num_gpu_blocks_override=8, enable_prefix_caching=False) as engine:
        check(model, prompts, generate(engine, prompts))
        assert engine.stats().num_preemptions


def test_a_video_that_was_dropped_half_way_serves_the_next_request(model_of):
    model = model_of("qwen3_vl")
    video = images.picture("qwen3_vl", 3, 4, 0, num_frames=12)
    with running(model) as engine:
        engine.add(images.request_for("dropped", [1, video, 2]))
        engine.step()
        engine.abort(["dropped"])
        check(model, [[3, 4, video, 2]], generate(engine, [[3, 4, video, 2]]))


@pytest.mark.parametrize(
    ("case", "platform"),
    [("qwen3_vl", "cpu"), ("qwen3_5", "cpu"), pytest.param("qwen3_vl", "cuda", marks=GPU)],
)
def test_three_axes_hold_with_drafts(model_of, case, platform):
    """With two tokens to draw from, some drafts hold and some do not."""
    model, prompts = model_of(case), prompts_for(case)
    with running(model, platform, speculative_config=DRAFTS) as engine:
        results = generate(engine, prompts, allowed_token_ids=(5, 6))
        assert 0 < engine.stats().num_accepted_tokens < engine.stats().num_draft_tokens
    check(model, prompts, results, "cuda" if platform == "cuda" else None)


def test_an_mtp_head_changes_no_reply_about_images(model_of):
    """transformers writes no head, so all weights are random."""
    model, prompts = model_of("qwen3_5"), prompts_for("qwen3_5")
    replies = []
    for drafts in (None, {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}):
        with running(model, load_format="dummy", speculative_config=drafts) as engine:
            replies.append([token_ids for token_ids, *_ in generate(engine, prompts)])
            assert bool(engine.stats().num_draft_tokens) == bool(drafts)
    assert replies[0] == replies[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "option"),
    [
        ("gemma4, small", "tensor_parallel_size"),
        ("qwen2_5_vl", "pipeline_parallel_size"),
    ],
)
def test_ranks_read_images(model_of, case, option):
    model, prompts = model_of(case), prompts_for(case)
    with running(model, max_num_batched_tokens=60, **{option: 2}) as engine:
        check(model, prompts, generate(engine, prompts))


def test_an_adapter_of_the_text_model_applies_to_images(model_of, tmp_path):
    model, prompts = model_of("qwen3_vl"), prompts_for("qwen3_vl")[:2]
    adapter, merged = write_adapter(tmp_path, model, 0, target_modules=["q_proj", "down_proj"])
    spec = AdapterFinder(EngineArgs(str(model), enable_lora=True)).find(
        LoRARequest("tuned", 1, str(adapter))
    )
    with running(model, enable_lora=True) as engine:
        results = generate(engine, prompts, adapter=spec)
    check(merged, prompts, results)


@pytest.mark.parametrize("options", [{}, {"language_model_only": True}])
def test_an_adapter_that_trained_the_tower_gets_a_warning(model_of, tmp_path, caplog, options):
    model = model_of("mistral3")
    adapter, _ = write_adapter(tmp_path, model, 0, target_modules=["q_proj"])
    spec = AdapterFinder(EngineArgs(str(model), enable_lora=True)).find(
        LoRARequest("tuned", 1, str(adapter))
    )
    with running(model, enable_lora=True, **options) as engine:
        assert engine.check_adapter(spec) is None
    assert ("also adapts the image encoder" in caplog.text) == (not options)


def test_the_store_misses_once_pixels_are_normalized_in_another_way(model_of, tmp_path):
    model, prompts = shutil.copytree(model_of("gemma3"), tmp_path / "m"), prompts_for("gemma3")[:1]

    def num_cached():
        with running(model, kv_store=tmp_path / "store", kv_offloading_size=1 / 16) as engine:
            return generate(engine, prompts)[0][2]

    assert [num_cached(), num_cached()] == [0, 64]
    (model / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.1, 0.1, 0.1]}))
    assert num_cached() == 0


def test_quantizing_on_loading_leaves_the_tower_in_floats(model_of):
    def bits(worker):
        decoder = worker._runner._passes[0].model
        parts = decoder.tower, decoder.blocks[0]
        return [{one.packed.matrix.format.bits for one in part.find(Linear)} for part in parts]

    with running(model_of("mistral3"), quantization="int8") as engine:
        assert engine.collective_rpc(bits, None, (), None) == [[{16}, {8}]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"language_model_only": True}, "language_model_only"),
        ({"limit_mm_per_prompt": {"image": 0, "video": 0}}, "limits of 0"),
        ({"hf_overrides": {"vision_feature_layer": -2}}, "vision_feature_layer is -2"),
        ({}, "no weights for its image encoder"),
    ],
)
def test_text_runs_without_the_towers_weights_and_the_engine_says_why(
    model_of, tmp_path, options, words
):
    model, prompts = model_of("mistral3"), [[*range(100, 130)]]
    tensors = load_file(model / "model.safetensors")
    text = {name: tensor for name, tensor in tensors.items() if "language_model" in name}
    save_file(text, tmp_path / "model.safetensors")
    (tmp_path / "config.json").symlink_to(model / "config.json")
    with running(tmp_path, **options) as engine:
        assert engine.info.media is None and words in engine.info.why_no_media
        check(model, prompts, generate(engine, prompts))


def test_a_platform_without_encoders_is_named(model_of, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "features", frozenset(Feature) - {Feature.MEDIA})
    with running(model_of("idefics3")) as engine:
        assert "Platform 'cpu' does not support encoders of media" in engine.info.why_no_media


@pytest.mark.slow
def test_smolvlm_describes_a_picture_with_the_logprobs_of_transformers():
    from PIL import Image, ImageDraw
    from transformers import AutoModelForImageTextToText, AutoProcessor

    name, settings = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
    image = Image.new("RGB", (640, 300), "white")
    ImageDraw.Draw(image).ellipse((40, 40, 260, 260), fill="red")
    ImageDraw.Draw(image).rectangle((380, 60, 580, 260), fill="blue")
    text = "<|im_start|>User:<image>What shapes and colours are in this picture?"
    text += "<end_of_utterance>\nAssistant:"
    with LLM(name, platform="cpu", max_model_len=256, mm_processor_kwargs=settings) as llm:
        params = SamplingParams(temperature=0, max_tokens=16, logprobs=5)
        [result] = llm.generate({"prompt": text, "multi_modal_data": {"image": image}}, params)
    [output] = result.outputs
    assert "red circle" in output.text and "blue square" in output.text

    inputs = AutoProcessor.from_pretrained(name)(image, text, return_tensors="pt", **settings)
    assert inputs.input_ids.tolist() == [result.prompt_token_ids]
    network = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    token_ids = torch.tensor([[*result.prompt_token_ids, *output.token_ids[:-1]]])
    with torch.no_grad():
        logits = network(token_ids, pixel_values=inputs.pixel_values).logits[0, -16:]
    for entries, exact in zip(output.logprobs, logits.log_softmax(-1), strict=True):
        ours = [entry.logprob for entry in entries.values()]
        assert ours == pytest.approx(exact[list(entries)].tolist(), abs=0.05)
