"""Each family's token ids and pixels, against transformers' processors over Pillow."""

import json
import shutil
import sys
from importlib import import_module
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from paceline import LLM, SamplingParams
from paceline.exceptions import ConfigError, PromptTooLongError, ValidationError
from tests.media.conftest import SPECIAL
from tests.support.images import CASES, PATCH, write_model
from tests.support.parity import CPU_TOLERANCE
from tests.support.pictures import as_video, asking, noise

SIZES = [(200, 120), (37, 311), (64, 64), (701, 463), (9, 5), (640, 7)]
PLAIN = {"do_rescale": False, "do_normalize": False}
PARTS = {  # the processor, that of its images, and its own settings
    "idefics3": ("Idefics3Processor", "Idefics3", {"image_seq_len": 4}),
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", "Qwen2VL", {}),
    "qwen3_vl": ("Qwen3VLProcessor", "Qwen2VL", {}),
    "qwen3_5": ("Qwen3VLProcessor", "Qwen2VL", {}),
    "gemma3": ("Gemma3Processor", "Gemma3", {"image_seq_length": 9}),
    "gemma4": (
        "Gemma4Processor",
        "Gemma4",
        {"feature_extractor": None, "video_processor": None},
    ),
    "mistral3": ("PixtralProcessor", "Pixtral", {"patch_size": 14, "spatial_merge_size": 2}),
}


@pytest.fixture
def oracle(monkeypatch):
    """Some processors import torchvision, to resize. Here Pillow does that for all of them."""
    from transformers.image_processing_backends import TorchvisionBackend

    for name in "", ".transforms", ".transforms.v2", ".transforms.v2.functional":
        monkeypatch.setitem(sys.modules, f"torchvision{name}", MagicMock())
    monkeypatch.setattr(TorchvisionBackend, "resize", resize_with_pillow)
    monkeypatch.setattr(
        transformers.ProcessorMixin, "check_argument_for_proper_class", lambda *args: None
    )

    def load(family, folder, **changes):
        name, images, own = PARTS[family]
        named = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
        named |= {"boa_token": "<boi>", "eoa_token": "<eoi>"}
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
            folder, pad_token="<pad>", extra_special_tokens=named if "gemma" in family else {}
        )
        settings = json.loads((folder / "preprocessor_config.json").read_text())
        images = getattr(transformers, f"{images}ImageProcessorPil")(**settings | PLAIN)
        from transformers.models.pixtral.processing_pixtral import PixtralProcessor

        kind = PixtralProcessor if family == "mistral3" else getattr(transformers, name)
        if family.startswith("qwen"):
            module = "qwen2_vl" if family == "qwen2_5_vl" else "qwen3_vl"
            found = import_module(f"transformers.models.{module}.video_processing_{module}")
            videos = getattr(found, f"{module[:5].title()}VLVideoProcessor")
            own = {"video_processor": videos(**settings | PLAIN, do_convert_rgb=False)}
        return kind(image_processor=images, tokenizer=tokenizer, **own | changes)

    return load


def frames_of(item):
    return np.frombuffer(item.data, np.uint8).reshape(item.shape)


def qwen_patches(item, patch):
    frames = frames_of(item)
    frames = frames.repeat(2, 0) if item.kind == "image" else frames
    count, height, width, _ = frames.shape
    cells = frames.reshape(count // 2, 2, height // patch // 2, 2, patch, -1, 2, patch, 3)
    return cells.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(
        count // 2 * height * width // patch**2, -1
    )


def assert_same_pixels(family, media, found):
    theirs = np.asarray(found["pixel_values"])
    if family.startswith("qwen"):
        patch = 14 if family == "qwen2_5_vl" else 16
        assert np.array_equal(np.concatenate([qwen_patches(one, patch) for one in media]), theirs)
        grids = [[1, one.shape[1] // patch, one.shape[2] // patch] for one in media]
        assert grids == np.asarray(found["image_grid_thw"]).tolist()
    elif family == "gemma4":
        for item, padded, places in zip(media, theirs, found["image_position_ids"], strict=True):
            _, height, width, _ = item.shape
            cells = frames_of(item).reshape(height // 16, 16, width // 16, 16, 3).swapaxes(1, 2)
            real = np.asarray(places)[:, 0] >= 0
            assert np.array_equal(cells.reshape(-1, 16 * 16 * 3), padded[real])
    elif family == "mistral3":
        for item, padded, (height, width) in zip(media, theirs, found["image_sizes"], strict=True):
            assert np.array_equal(frames_of(item)[0], padded.transpose(1, 2, 0)[:height, :width])
    else:
        tiles = theirs.reshape(-1, *theirs.shape[-3:]).transpose(0, 2, 3, 1)
        assert np.array_equal(np.concatenate(list(map(frames_of, media))), tiles)


@pytest.mark.parametrize(
    ("family", "kwargs"),
    [
        *((family, {}) for family in PARTS),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 100}}),
        ("idefics3", {"do_resize": False}),
        ("qwen2_5_vl", {"min_pixels": 20_000, "max_pixels": 30_000}),
        ("qwen3_vl", {"size": {"shortest_edge": 1024, "longest_edge": 9000}}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 30}),
        ("gemma4", {"max_soft_tokens": 140}),
        ("mistral3", {"size": {"longest_edge": 400}}),
    ],
    ids=str,
)
def test_images_give_transformers_ids_and_pixels(front, oracle, family, kwargs):
    ours, images = front(family), [noise(*size) for size in SIZES]
    prompt = ours.chat(asking(images[0], "and", *images[1:], "?"), mm_processor_kwargs=kwargs)
    processor = oracle(family, ours.folder)
    image = {"type": "image"}
    text = processor.tokenizer.apply_chat_template(
        asking(image, "and", *[image] * 5, "?"), tokenize=False
    )
    found = processor(text=[text], images=[images], add_special_tokens=False, **kwargs)
    assert prompt.text == text
    assert prompt.token_ids == np.asarray(found["input_ids"][0]).tolist()
    assert_same_pixels(family, prompt.media, found)

    placeholder = prompt.token_ids[prompt.media[0].start]
    spans = [prompt.token_ids[item.start : item.end] for item in prompt.media]
    assert all(span[0] == span[-1] == placeholder for span in spans)
    assert sum(span.count(placeholder) for span in spans) == prompt.token_ids.count(placeholder)
    given = {"multi_modal_data": {"image": images}, "mm_processor_kwargs": kwargs}
    assert ours.read({"prompt": text} | given).media == prompt.media


def resize_with_pillow(self, image, size, resample, **_):
    videos = image.permute(0, 1, 3, 4, 2).numpy()
    resized = [
        [Image.fromarray(frame).resize((size.width, size.height), resample) for frame in video]
        for video in videos
    ]
    return torch.from_numpy(np.array(resized)).permute(0, 1, 4, 2, 3).contiguous()


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize(("count", "fps", "size"), [(47, 10, (200, 120)), (5, 25, (20, 90))])
def test_video_gives_transformers_ids_and_pixels(front, oracle, family, count, fps, size):
    ours, frames = front(family), [noise(*size, seed) for seed in range(count)]
    file = as_video(frames, fps, "matroska", "ffv1", "bgr0")  # it loses nothing
    prompt = ours.chat(asking({"type": "video", "video": file}, "?"))
    processor = oracle(family, ours.folder)
    metadata = {"total_num_frames": count, "fps": fps}
    found = processor(
        text=[prompt.text],
        videos=[np.stack(frames)],
        video_metadata=[metadata],
        do_sample_frames=True,
        fps=2,
        cap_pixels_per_frame=False,
    )
    [item] = prompt.media
    assert prompt.token_ids == found["input_ids"][0]
    patch = processor.image_processor.patch_size
    assert np.array_equal(qwen_patches(item, patch), found["pixel_values_videos"])
    if family == "qwen2_5_vl":
        assert 2 * item.frame_seconds == pytest.approx(found["second_per_grid_ts"][0])
    assert ours.item((np.stack(frames), metadata), "video").digest == item.digest


SMALL_AREA = {"size": {"shortest_edge": 64, "longest_edge": 2500}, "patch_size": PATCH}
TINY = {  # for the tiny models: the settings of the image processor, and of the whole
    "qwen2_5_vl": (SMALL_AREA, {}),
    "qwen3_vl": (SMALL_AREA, {}),
    "qwen3_5": (SMALL_AREA, {}),
    "gemma3": ({"size": {"height": 32, "width": 32}}, {"image_seq_length": 16}),
    "gemma4": ({"max_soft_tokens": 70, "patch_size": PATCH}, {}),
    "mistral3": ({"size": {"longest_edge": 40}}, {"patch_size": PATCH}),
}


@pytest.mark.parametrize("family", TINY)
def test_a_chat_gives_the_logprobs_of_transformers_processor_and_model(
    checkpoint, oracle, tmp_path, monkeypatch, family
):
    settings, own = TINY[family]
    monkeypatch.setitem(CASES[family][1], "vocab_size", 512)
    monkeypatch.setitem(CASES["gemma4"][2]["vision_config"], "position_embedding_size", 32)
    config = json.loads((write_model(tmp_path, family) / "config.json").read_text())
    named = json.loads((checkpoint(family) / "config.json").read_text())
    config |= {key: value for key, value in named.items() if "_token_" in key}
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(checkpoint(family) / name, tmp_path)
    settings = settings | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "do_normalize": True}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps(config))

    images, frames = [noise(50, 40), noise(31, 33)], [noise(40, 24, seed) for seed in range(30)]
    video, more = [], {}
    if family.startswith("qwen"):
        video = [{"type": "video", "video": as_video(frames, 10, "matroska", "ffv1", "bgr0")}]
        more = {"videos": [np.stack(frames)], "do_sample_frames": True, "fps": 2}
        more["video_metadata"] = [{"total_num_frames": 30, "fps": 10}]
    typed = "".join(SPECIAL)
    chats = [asking(images[0], *video, text, images[1], text) for text in ("and", typed)]
    with LLM(tmp_path, max_model_len=512, num_gpu_blocks_override=64) as llm:
        output, other = llm.chat(chats, SamplingParams(max_tokens=1, logprobs=20))
    assert other.outputs[0].finish_reason != "error"

    processor = oracle(family, tmp_path, **own)
    inputs = processor(text=[output.prompt], images=[images], return_tensors="pt", **more)
    inputs = {k: v / 127.5 - 1 if k.startswith("pixel_v") else v for k, v in inputs.items()}
    assert inputs["input_ids"][0].tolist() == output.prompt_token_ids
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        expected = model(**inputs).logits[0, -1].log_softmax(-1).tolist()
    for token_id, found in output.outputs[0].logprobs[0].items():
        assert found.logprob == pytest.approx(expected[token_id], abs=CPU_TOLERANCE)


def test_frames_that_were_picked_keep_their_times(front):
    ours, frames = front(), [noise(64, 64, seed) for seed in range(3)]

    def times(video, **kwargs):
        text = "<|vision_start|><|video_pad|><|vision_end|>"
        given = {"prompt": text, "multi_modal_data": {"video": video}}
        prompt = ours.read(given | {"mm_processor_kwargs": kwargs})
        ids = {"prompt": None, "prompt_token_ids": ours.tokenizer.encode(text)}
        assert ours.read(given | ids | {"mm_processor_kwargs": kwargs}).media == prompt.media
        return ours.tokenizer.decode(prompt.token_ids, skip_special_tokens=True)

    metadata = {"fps": 10, "frames_indices": np.array([0, 20, 70]), "duration": 8}
    assert times((frames, metadata)) == "<1.0 seconds><7.0 seconds>"
    assert times(frames, fps=0.5) == times([np.stack(frames)], fps=0.5)
    assert times(frames, fps=0.5) == "<1.0 seconds><4.0 seconds>"


def test_a_digest_covers_pixels_shape_and_speed(front):
    ours, black = front("qwen2_5_vl"), Image.new("RGB", (56, 112))
    items = [
        *(ours.item(image) for image in (black, black.rotate(90, expand=True), noise(56, 112))),
        *(ours.item([black] * 2, "video", fps=fps) for fps in (1, 2)),
    ]
    assert len({item.digest for item in items}) == len(items)
    assert ours.item(np.asarray(black)).data is items[0].data  # from the cache
    assert front("qwen2_5_vl", mm_processor_cache_gb=0).item(black) == items[0]


def test_what_the_engine_cannot_take_is_shrunk_or_refused(front):
    assert front(max_frame_rows=24).item(noise(600, 400)).shape == (1, 128, 192, 3)
    with pytest.raises(ValidationError, match=r"Image 1 .* takes 64 tokens.* takes 24"):
        front("gemma4", max_frame_rows=24).item(noise(50, 50))
    with pytest.raises(PromptTooLongError, match="with its media the prompt has at least 64"):
        front("gemma4", context=50).item(noise(50, 50))
    with pytest.raises(ValidationError, match="one side over 200 times the other"):
        front().item(noise(402, 2))


def test_a_requests_settings_go_over_the_engines(front):
    ours = front(mm_processor_kwargs={"max_pixels": 4096, "videos_kwargs": {"fps": 1}})
    assert ours.item(noise(320, 320)).shape == (1, 64, 64, 3)
    assert ours.item(noise(320, 320), size={"longest_edge": 16384}).shape == (1, 128, 128, 3)
    assert ours.item([noise(64, 64)] * 2, "video").frame_seconds == 1
    no_video = front(limit_mm_per_prompt={"video": 0})
    assert no_video.item(noise(64, 64), fps=2, do_sample_frames=True).shape == (1, 64, 64, 3)
    for wrong in {"max_pixel": 1}, {"max_pixels": 0}, {"images_kwargs": {"fps": 1}}, {"size": 3}:
        with pytest.raises(ValidationError, match="mm_processor_kwargs"):
            ours.item(noise(8, 8), **wrong)
        with pytest.raises(ConfigError, match="mm_processor_kwargs"):
            front(mm_processor_kwargs=wrong)
