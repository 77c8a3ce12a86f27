"""Tiny models with towers, prompts with random pictures, and their check against transformers."""

import copy
import functools
import hashlib
import json
from typing import NamedTuple

import numpy as np
import torch

from paceline.config import EngineArgs
from paceline.engine.core import Engine
from paceline.messages import EngineRequest, Media, SamplingSpec
from tests.support.models import with_random_weights
from tests.support.parity import CPU_TOLERANCE

IMAGE, VIDEO, NUM_OUTPUTS, PATCH, FRAME_SECONDS = 300, 301, 12, 4, 0.75
MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.25])

_TEXT = {
    "vocab_size": 302,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 48,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SIZES = {"hidden_size": 144, "intermediate_size": 88, "patch_size": PATCH}  # heads of 72
_VISION = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = _SIZES | {"depth": 3, "num_heads": 2, "out_hidden_size": 96}
_QWEN_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
_QWEN_3 = _QWEN | {"num_position_embeddings": 25}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [10, 8, 6]}
_DEEPSTACK = {"vision_config": _QWEN_3 | {"deepstack_visual_indexes": [0, 1]}, **_QWEN_IDS}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
_GEMMA_4 = _WINDOWS | {"global_head_dim": 64, "hidden_size_per_layer_input": 0}
_GEMMA_4_VISION = _VISION | {
    "num_key_value_heads": 2,
    "head_dim": 72,
    "position_embedding_size": 20,
}

# By case: the family, what its text model has beyond `_TEXT`, and the rest of its config.
CASES = {
    "idefics3": (
        "idefics3",
        {"model_type": "llama"},
        {"vision_config": _VISION | {"image_size": 26}, "image_token_id": IMAGE},
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        {"rope_parameters": _AXES},
        {
            "vision_config": _QWEN
            | {"hidden_size": 160, "window_size": 16, "fullatt_block_indexes": [1]},
            **_QWEN_IDS,
        },
    ),
    "qwen3_vl": ("qwen3_vl", {"rope_parameters": _AXES, "num_hidden_layers": 3}, _DEEPSTACK),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        {"rope_parameters": _AXES, "num_experts": 3, "num_experts_per_tok": 3}
        | {"moe_intermediate_size": 32},
        _DEEPSTACK | {"vision_config": _QWEN_3 | {"deepstack_visual_indexes": [1]}},
    ),
    "qwen3_5": (
        "qwen3_5",
        {
            "layer_types": ["linear_attention", "full_attention"],
            "rope_parameters": _AXES | {"mrope_section": [5, 4, 3], "partial_rotary_factor": 0.5},
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 64,
            "linear_value_head_dim": 64,
        },
        {"vision_config": _QWEN_3, **_QWEN_IDS},
    ),
    "gemma3": (
        "gemma3",
        _WINDOWS | {"query_pre_attn_scalar": 40},
        {
            "vision_config": _VISION | {"image_size": 32},
            "mm_tokens_per_image": 16,
            "image_token_index": IMAGE,
        },
    ),
    "gemma4": (
        "gemma4",
        _GEMMA_4 | {"use_bidirectional_attention": "vision"},
        {"vision_config": _GEMMA_4_VISION | {"standardize": True}, "image_token_id": IMAGE},
    ),
    "gemma4, small": (
        "gemma4",
        _GEMMA_4 | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 302},
        {"vision_config": _GEMMA_4_VISION | {"use_clipped_linears": True}, "image_token_id": IMAGE},
    ),
    "gemma4_unified": (
        "gemma4_unified",
        _WINDOWS | {"global_head_dim": 64},
        {
            "vision_config": {
                "patch_size": PATCH,
                "pooling_kernel_size": 2,
                "mm_embed_dim": 64,
                "output_proj_dims": 64,
                "mm_posemb_size": 8,
            },
            "image_token_id": IMAGE,
        },
    ),
    "mistral3": (
        "mistral3",
        {"model_type": "mistral", "sliding_window": None},
        {"vision_config": _VISION | {"model_type": "pixtral"}, "image_token_index": IMAGE},
    ),
}


@torch.no_grad()
def write_model(folder, case):
    from transformers import AutoConfig

    family, text, rest = copy.deepcopy(CASES[case])
    config = AutoConfig.for_model(family, text_config=_TEXT | text, **rest)
    model = with_random_weights(config)
    for name, tensor in model.named_parameters():
        if tensor.ndim > 3:  # a convolution
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        elif "pos" in name and "emb" in name:
            tensor.normal_(0, 0.5)
        elif (
            tensor.ndim == 1 and name.endswith("weight") and ("visual." in name or "tower." in name)
        ):
            tensor.uniform_(0.7, 1.5).mul_(0.15 if "k_norm" in name else 1)
    for name, tensor in model.named_buffers():
        if name.endswith(("put_min", "put_max", "std_scale", "std_bias")):
            tensor.uniform_(1, 2).mul_(-1 if name.endswith("min") else 1)
    model.to(torch.bfloat16).save_pretrained(folder)
    colours = {"image_mean": MEAN.tolist(), "image_std": STD.tolist(), "do_normalize": True}
    (folder / "preprocessor_config.json").write_text(json.dumps(colours))
    return folder


class Picture(NamedTuple):
    kind: str
    pixels: np.ndarray  # uint8 [frames or tiles, height, width, 3]
    token_ids: list[int]


def picture(case, lines, columns, seed, num_frames=0):
    """It has so many units, if the family takes any size. With `num_frames`, it is a video."""
    family, unit, count = CASES[case][0], 2 * PATCH, max(num_frames, 1)
    shape, token_ids = (lines * unit, columns * unit), [IMAGE] * (lines * columns)
    if num_frames:
        stamp = [] if family == "qwen2_5_vl" else [7, 8]
        token_ids = ((stamp + [VIDEO] * len(token_ids)) * (num_frames // 2))[len(stamp) :]
    elif family == "idefics3":
        shape, count, token_ids = (26, 26), lines, (([IMAGE] * 9 + [7]) * lines)[:-1]
    elif family == "gemma3":
        shape, token_ids = (32, 32), [IMAGE] * 16
    elif family == "gemma4":
        shape = lines * 3 * PATCH, columns * 3 * PATCH
    elif family == "mistral3":
        token_ids = (([IMAGE] * columns + [7]) * lines)[:-1]
    pixels = np.random.default_rng(seed).integers(256, size=(count, *shape, 3), dtype=np.uint8)
    return Picture("video" if num_frames else "image", pixels, token_ids)


def prompts_for(case):
    """A prompt is a list of tokens and pictures. The first two differ only in their pixels."""
    wide, tall, other = picture(case, 3, 5, 0), picture(case, 4, 3, 1), picture(case, 3, 5, 2)
    prompts = [
        [*range(10, 21), wide, 5, 6, tall, *range(30, 50)],
        [*range(10, 21), other, 5, 6, tall, *range(30, 50)],
        [*range(100, 130)],
        [9, tall],
    ]
    if case.startswith("qwen"):
        prompts.append([3, 4, picture(case, 2, 3, 3, num_frames=6), 5, wide, 6])
    return prompts


def request_for(name, prompt, **fields):
    token_ids, media = [], []
    for part in prompt:
        if isinstance(part, Picture):
            data, span = part.pixels.tobytes(), (len(token_ids), len(part.token_ids))
            content = part.pixels.shape, data, FRAME_SECONDS * (part.kind == "video")
            media.append(Media(part.kind, hashlib.blake2b(data).digest(), *span, *content))
        token_ids += part.token_ids if isinstance(part, Picture) else [part]
    sampling = SamplingSpec(
        seed=1,
        max_tokens=NUM_OUTPUTS,
        temperature=fields.pop("temperature", 0.8),
        allowed_token_ids=fields.pop("allowed_token_ids", ()),
        logit_bias={IMAGE: -100.0, VIDEO: -100.0},
        logprobs=5,
        prompt_logprobs=fields.pop("prompt_logprobs", None),
    )
    return EngineRequest(
        request_id=name, prompt_token_ids=token_ids, sampling=sampling, media=tuple(media), **fields
    )


def start(model, platform="cpu", **options):
    """Chunks of 20 tokens end inside the images."""
    sizes = {"block_size": 16, "max_model_len": 128, "max_num_batched_tokens": 20}
    sizes |= {"num_gpu_blocks_override": 64, "max_num_seqs": 4}
    return Engine(EngineArgs(str(model), platform=platform, **sizes | options))


def generate(engine, prompts, **fields):
    """For each prompt: all its tokens, the scores of the last of them, and its prefix hit."""
    requests = [request_for(str(index), prompt, **fields) for index, prompt in enumerate(prompts)]
    results = [[list(request.prompt_token_ids), [], 0] for request in requests]
    for request in requests:
        engine.add(request)
    while engine.has_work():
        for update in engine.step():
            result = results[int(update.request_id)]
            if update.first:
                result[1:] = update.first.prompt_scores or [], update.first.num_cached_tokens
            result[0] += update.token_ids
            result[1] += update.scores
    return results


def check(model, prompts, results, bfloat16_on=None):
    """With `bfloat16_on`, the limit is twice the error of transformers' own bfloat16 there."""
    ours, theirs = [], [0.0]
    for prompt, (token_ids, scores, _) in zip(prompts, results, strict=True):
        assert len(scores) >= NUM_OUTPUTS
        pictures = [part for part in prompt if isinstance(part, Picture)]
        exact = _logprobs(model, token_ids, pictures, torch.float32, "cpu")
        narrow = bfloat16_on and _logprobs(model, token_ids, pictures, torch.bfloat16, bfloat16_on)
        for position, entry in enumerate(scores, len(token_ids) - len(scores) - 1):
            ids, values = np.frombuffer(entry.token_ids, "i4"), np.frombuffer(entry.values, "f4")
            assert ids[0] == token_ids[position + 1]
            ours += list(abs(values - exact[position, ids]))
            if bfloat16_on:
                theirs += list(abs(narrow[position, ids] - exact[position, ids]))
    error, tolerance = np.max(ours), 2 * max(theirs) if bfloat16_on else CPU_TOLERANCE
    print(f"largest error {error:.5f}, allowed {tolerance:.5f}")
    assert error <= tolerance


@functools.lru_cache(2)
def _network(model, dtype, device):
    from transformers import AutoModelForImageTextToText

    options = {"dtype": dtype, "attn_implementation": "eager"}
    return AutoModelForImageTextToText.from_pretrained(model, **options).to(device)


@torch.no_grad()
def _logprobs(model, token_ids, pictures, dtype, device):
    network, ids = _network(model, dtype, device), torch.tensor([token_ids])
    inputs = {
        "input_ids": ids,
        **(_inputs(network.config.model_type, ids, pictures) if pictures else {}),
    }
    for name, tensor in inputs.items():
        inputs[name] = tensor.to(device, dtype if name.startswith("pixel_values") else tensor.dtype)
    if network.config.model_type == "gemma4_unified" and pictures:
        # These are the masks of `generate`. Left alone, `forward` lets every layer see ahead.
        shaped = torch.empty(*ids.shape, 1, dtype=dtype, device=device)
        fixed = network.config, shaped, None, None, None, inputs["mm_token_type_ids"], True
        inputs["attention_mask"] = network.create_masks_for_generate(*fixed)
    network.model.rope_deltas = None  # Qwen's models would go on from the last prompt
    return network(**inputs, use_cache=False).logits[0].float().log_softmax(-1).cpu().numpy()


def _inputs(family, ids, pictures):
    """What the family's processor in transformers would give."""
    values = [torch.from_numpy((one.pixels / 255 - MEAN) / STD).float() for one in pictures]
    types = (ids == IMAGE) + 2 * (ids == VIDEO)
    if family.startswith("qwen"):
        return _qwen_inputs([one.kind for one in pictures], values) | {"mm_token_type_ids": types}
    if family.startswith("gemma4"):
        return _gemma4_inputs(values, PATCH * (1 if family == "gemma4" else 2)) | {
            "mm_token_type_ids": types
        }
    values = [one.movedim(-1, 1) for one in values]
    if family == "idefics3":
        return {"pixel_values": torch.cat(values)[None]}
    if family == "gemma3":
        return {"pixel_values": torch.cat(values), "token_type_ids": types}
    sizes = torch.tensor([one.shape[2:] for one in values])
    padded = torch.zeros(len(values), 3, *sizes.amax(0))
    for target, [image] in zip(padded, values, strict=True):
        target[:, : image.shape[1], : image.shape[2]] = image
    return {"pixel_values": padded, "image_sizes": sizes}


def _qwen_inputs(kinds, values):
    inputs = {}
    for kind, frames in zip(kinds, values, strict=True):
        frames = frames.repeat(2, 1, 1, 1) if kind == "image" else frames
        grid = len(frames) // 2, frames.shape[1] // PATCH, frames.shape[2] // PATCH
        split = frames.view(grid[0], 2, grid[1] // 2, 2, PATCH, grid[2] // 2, 2, PATCH, 3)
        name = "pixel_values" if kind == "image" else "pixel_values_videos"
        patches = split.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 6 * PATCH**2)
        inputs.setdefault(name, []).append(patches)
        inputs.setdefault(f"{kind}_grid_thw", []).append(torch.tensor([grid]))
        if kind == "video":
            inputs.setdefault("second_per_grid_ts", []).append(torch.tensor([2 * FRAME_SECONDS]))
    return {name: torch.cat(parts) for name, parts in inputs.items()}


def _gemma4_inputs(values, patch):
    patches, places = (
        torch.zeros(len(values), 144, 3 * patch**2),
        torch.full((len(values), 144, 2), -1),
    )
    for index, [image] in enumerate(values):
        lines, columns = image.shape[0] // patch, image.shape[1] // patch
        split = image.view(lines, patch, columns, patch, 3).transpose(1, 2)
        patches[index, : lines * columns] = split.reshape(lines * columns, -1)
        grid = torch.cartesian_prod(torch.arange(lines), torch.arange(columns))
        places[index, : lines * columns] = grid.flip(1)
    return {"pixel_values": patches, "image_position_ids": places}
