"""Estimates the memory that an engine needs from its config alone, with no device opened."""

import math
from collections import Counter
from typing import Any

import torch

from paceline.config import EngineArgs, ModelConfig
from paceline.config.parallel import Place, local_places, num_engines
from paceline.config.pooling import Pooling
from paceline.exceptions import ConfigError
from paceline.messages import MemoryNeed
from paceline.models import FoundModel
from paceline.models.network import Network
from paceline.platforms import select_platform
from paceline.worker.factory import find_for
from paceline.worker.media import TowerSizes, attach_tower
from paceline.worker.memory import Limits
from paceline.worker.placement import check_split
from paceline.worker.setup import Setup, resolve_setup

_PROCESS_BYTES = 512 * 2**20  # a GPU's context, or torch on a host, which no engine's share counts
_HEADROOM_BYTES = 512 * 2**20  # which an engine on an accelerator keeps beyond its profile run
_LEAST_CACHE_TOKENS = 16384  # so that a model with a short context still runs a batch
_LEAST_STATES = 32
_ACTIVATIONS_PER_TOKEN = 12  # float32 vectors of the residual stream's width, at a step's peak
_VOCABULARIES_PER_SEQ = 5  # float32 rows: logits, their copies in the sampler, and token counts


def estimate_need(args: EngineArgs) -> MemoryNeed:
    """It refuses what a start would refuse before it read any weights."""
    places = [p for replica in range(num_engines(args)) for p in local_places(args, replica)]
    platform = select_platform(args.platform)
    is_host, total = platform.device_count() is None, platform.divisible_memory()
    sharers = Counter("the host" if is_host else f"{platform.name}:{p.device or 0}" for p in places)
    most: float = 0
    for place in _first_of_each_stage(places):
        config, pooling, found = find_for(args, place)
        check_split(args, found.network, place)
        setup = resolve_setup(args, config, found, pooling, platform)
        most = max(most, _rank_bytes(args, config, pooling, found, setup))
    if max(place.device or 0 for place in places) >= (platform.device_count() or math.inf):
        raise ConfigError(f"{args.model} asks for more devices than {platform.name!r} sees here.")
    most += _PROCESS_BYTES + (0 if is_host else _HEADROOM_BYTES)
    has_fixed_cache = args.kv_cache_memory_bytes or args.num_gpu_blocks_override
    ranks = max(sharers.values())
    return MemoryNeed(
        devices=tuple(sharers),
        share=min(ranks * most / total, 1.0) if total else None,
        overhead=ranks * _PROCESS_BYTES / total if total else 0.0,
        default_share=platform.default_memory_utilization,
        grows=not (has_fixed_cache or setup.limits.whole_prompts),
        max_model_len=setup.limits.max_model_len,
    )


def _first_of_each_stage(places: list[Place]) -> list[Place]:
    return list({place.stage: place for place in places if place.shard == 0}.values())


def _rank_bytes(
    args: EngineArgs,
    config: ModelConfig,
    pooling: Pooling | None,
    found: FoundModel[Any],
    setup: Setup,
) -> float:
    """Its weights, a step's scratch memory, and a cache that holds a whole context."""
    if (network := found.network) is None:  # transformers runs it, and declares nothing
        return math.inf
    stored = config.dtype if config.dtype in ("bfloat16", "float16") else "float32"
    width = getattr(torch, setup.resolve_dtype(args, config, stored, pooling)).itemsize
    limits = setup.limits
    words = limits.max_num_batched_tokens * config.size("hidden_size") * _ACTIVATIONS_PER_TOKEN
    words += limits.max_num_seqs * limits.max_model_len  # the table of tokens
    words += limits.audio_rows * config.size("hidden_size") * _ACTIVATIONS_PER_TOKEN
    if pooling is None:
        words += limits.max_num_seqs * config.vocab_size * _VOCABULARIES_PER_SEQ
    cache = args.kv_cache_memory_bytes or _cache_bytes(args, network, limits, width)
    tower = attach_tower(args, config, None if pooling else network, setup, None)
    if not isinstance(tower, str):
        sizes, vision = TowerSizes.of(tower, limits), config.section("vision_config")
        patches, stream = sizes.largest_pass * tower.merge**2, vision.size("hidden_size", 1152)
        words += patches * stream * _ACTIVATIONS_PER_TOKEN
        words += sizes.store * tower.num_planes * tower.width
    return network.least_bytes(found.weight_format, 8 * width) + 4 * words + cache


def _cache_bytes(args: EngineArgs, network: Network, limits: Limits, width: int) -> int:
    step, length = limits.max_num_batched_tokens, max(limits.max_model_len, _LEAST_CACHE_TOKENS)
    if limits.whole_prompts:
        length = 2 * (step + limits.max_num_seqs * limits.block_size)
    blocks = args.num_gpu_blocks_override
    values = 0
    for spec in network.attention_specs:
        kept = min(length, 2 * spec.window + step) if spec.window else length
        per_token = spec.num_kv_heads * spec.head_dim * (1 if spec.is_plain else 2)
        values += per_token * (blocks * limits.block_size if blocks else kept)
    state_words = sum(
        spec.conv_width * spec.columns + math.prod(spec.shape or (0,))
        for spec in network.state_specs
    )
    return values * (1 if args.kv_cache_dtype == "fp8" else width) + 4 * _LEAST_STATES * state_words
