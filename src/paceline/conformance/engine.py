"""A whole engine on a tiny random model, with graphs, beside the reference platform."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from paceline.api.llm import LLM
from paceline.config import EngineArgs
from paceline.inputs import TokensPrompt
from paceline.outputs import RequestOutput
from paceline.platforms.base import Feature, Platform
from paceline.sampling_params import SamplingParams

_VOCAB, _HIDDEN, _INNER, _HEAD, _LAYERS, _EXPERTS = 512, 128, 256, 64, 2, 4
_NEW_TOKENS = 8
_PROMPTS = [[(7 * at + length) % _VOCAB for at in range(length)] for length in (45, 1, 12)]
# In nats. A wrong mask or rotation is off by about 1.
_TOLERANCE = {"bfloat16": 0.15, "float16": 0.03, "float32": 0.002}


def kinds(platform: Platform) -> list[str]:
    needs = {"experts": Feature.EXPERTS, "speculation": Feature.SPECULATION}
    return ["dense", *(kind for kind, feature in needs.items() if feature in platform.features)]


def check_tiny_model(kind: str, args: EngineArgs) -> None:
    """Prompts go in by chunks, beside decoding; the reference then scores what was generated."""
    with tempfile.TemporaryDirectory(prefix="paceline-check-") as folder:
        _write_model(Path(folder), "mixtral" if kind == "experts" else "llama")
        settings: dict[str, Any] = {"attention_backend": args.attention_backend}
        if kind == "speculation":  # the model drafts for itself
            drafts = {"model": folder, "num_speculative_tokens": 2, "adaptive": False}
            settings["speculative_config"] = {"method": "draft_model", **drafts}
        params = SamplingParams(max_tokens=_NEW_TOKENS, seed=1, ignore_eos=True, logprobs=0)
        results = _generate(
            folder, _PROMPTS, params, dtype=args.dtype, platform=args.platform, **settings
        )
        wholes = [[*p, *r.outputs[0].token_ids] for p, r in zip(_PROMPTS, results, strict=True)]
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        truths = _generate(folder, wholes, params, dtype=args.dtype, platform="reference")
    for result, truth in zip(results, truths, strict=True):
        (output,) = result.outputs
        assert len(output.token_ids) == _NEW_TOKENS, f"generation ended: {output.stop_reason}"
        assert output.logprobs is not None and truth.prompt_logprobs is not None
        expected = truth.prompt_logprobs[-_NEW_TOKENS:]
        for token, ours, theirs in zip(output.token_ids, output.logprobs, expected, strict=True):
            assert theirs is not None
            error = abs(ours[token].logprob - theirs[token].logprob)
            assert error < _TOLERANCE[args.dtype], f"a logprob is off by {error:.4f}"


def _generate(
    folder: str, prompts: list[list[int]], params: SamplingParams, **options: Any
) -> list[RequestOutput]:
    sizes: dict[str, Any] = {"max_num_seqs": 4, "max_num_batched_tokens": 32}
    with LLM(
        folder, skip_tokenizer_init=True, num_gpu_blocks_override=16, **sizes, **options
    ) as llm:
        requests = [TokensPrompt(prompt_token_ids=prompt) for prompt in prompts]
        return llm.generate(requests, params, use_tqdm=False)


def _write_model(folder: Path, family: str) -> None:
    config = {
        "model_type": family,
        "vocab_size": _VOCAB,
        "hidden_size": _HIDDEN,
        "intermediate_size": _INNER,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": _HEAD,
        "max_position_embeddings": 64,
    }
    if family == "mixtral":  # a token takes every expert, so rounding cannot change its route
        config |= {"num_local_experts": _EXPERTS, "num_experts_per_tok": _EXPERTS}
    (folder / "config.json").write_text(json.dumps(config))
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in _shapes(family):
        values = torch.randn(shape, generator=generator)
        values = 1 + values / 8 if len(shape) == 1 else values * 1.2 * shape[1] ** -0.5
        tensors[f"{name}.weight"] = values.bfloat16()
    save_file(tensors, folder / "model.safetensors")


def _shapes(family: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield from {"model.embed_tokens": (_VOCAB, _HIDDEN), "lm_head": (_VOCAB, _HIDDEN)}.items()
    yield "model.norm", (_HIDDEN,)
    mlp = (_INNER, _HIDDEN), (_INNER, _HIDDEN), (_HIDDEN, _INNER)
    for at in (f"model.layers.{index}." for index in range(_LAYERS)):
        for norm in ("input", "post_attention"):
            yield f"{at}{norm}_layernorm", (_HIDDEN,)
        for letter, outputs in zip("qkvo", (2 * _HEAD, _HEAD, _HEAD, _HIDDEN), strict=True):
            yield f"{at}self_attn.{letter}_proj", (outputs, _HIDDEN)
        if family == "llama":
            yield from zip((f"{at}mlp.{x}_proj" for x in ("gate", "up", "down")), mlp, strict=True)
            continue
        yield f"{at}block_sparse_moe.gate", (_EXPERTS, _HIDDEN)
        for expert in range(_EXPERTS):
            names = (f"{at}block_sparse_moe.experts.{expert}.w{x}" for x in "132")
            yield from zip(names, mlp, strict=True)
