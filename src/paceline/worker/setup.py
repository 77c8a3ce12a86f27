"""Settles an engine's options against its platform. Whatever is refused here reads no weights."""

from dataclasses import dataclass, replace
from typing import Any

from paceline.config import EngineArgs, ModelConfig
from paceline.config.graphs import CUDAGraphMode
from paceline.config.parallel import joined_replicas
from paceline.config.pooling import Pooling
from paceline.config.speech import read_speech
from paceline.exceptions import ConfigError
from paceline.models import FoundModel
from paceline.models.layers import Attention, Experts, LatentAttention
from paceline.models.layers.sparse import EntryCache
from paceline.models.loading.formats import WeightFormat
from paceline.platforms.base import AttentionBackend, Feature, GraphSizes, Platform
from paceline.worker.graph_modes import Steps, resolve_graphs
from paceline.worker.memory import Limits

# Models whose residual streams grow past 65,504, the largest float16.
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text", "glm4")


@dataclass(frozen=True)
class Setup:
    platform: Platform
    backend: AttentionBackend
    limits: Limits
    graph_mode: CUDAGraphMode
    graph_sizes: GraphSizes

    @property
    def warm_up_sizes(self) -> GraphSizes:
        """Steps of these sizes need, between them, the kernels of graphs and of eager steps."""
        ours, usual = self.graph_sizes, self.platform.graph_sizes
        budget = self.limits.max_num_batched_tokens  # which only a graph's padding passes
        decode = {*ours.decode, *(min(size, budget) for size in usual.decode)}
        mixed = {*ours.mixed, *(min(size, budget) for size in usual.mixed)}
        return replace(usual, decode=tuple(sorted(decode)), mixed=tuple(sorted(mixed)))

    def resolve_dtype(
        self, args: EngineArgs, config: ModelConfig, stored: str, pooling: Pooling | None
    ) -> str:
        """The weights' type, for a checkpoint of type `stored`."""
        dtype = self.platform.auto_dtype(stored) if args.dtype == "auto" else args.dtype
        is_launched = args.distributed_executor_backend == "external_launcher"
        has_trainer = is_launched or args.weight_transfer_config is not None
        if args.dtype == "auto" and has_trainer and not args.cpu_bfloat16_dot:
            dtype = self.platform.trainer_dtype or dtype
        is_narrowed = args.dtype == "auto" and dtype != stored
        if is_narrowed and pooling and pooling.is_encoder and "float16" in self.platform.dtypes:
            dtype = "float16"  # finer than bfloat16, and post-norm layers keep values in its range
        is_widened = args.dtype == "auto" and stored == "float32" and self.limits.audio_rows
        if is_widened and "float16" in self.platform.dtypes:
            dtype = "float16"  # Whisper was published in it, so OpenAI's weights lose nothing
        if dtype == "float16" and config.model_type in _OVERFLOW_FLOAT16:
            dtype = "bfloat16" if "bfloat16" in self.platform.dtypes else "float32"
        _require("dtype", dtype, self.platform, "dtypes", self.backend)
        return dtype


def resolve_setup(
    args: EngineArgs,
    config: ModelConfig,
    found: FoundModel[Any],
    pooling: Pooling | None,
    platform: Platform,
) -> Setup:
    backend = platform.attention_backend(args)
    if config.model_type in _OVERFLOW_FLOAT16:
        wider = " or ".join(dtype for dtype in platform.dtypes if dtype != "float16")
        if args.dtype == "float16" or not wider:
            cure = f"Set dtype to {wider}, or leave it out." if wider else "This chip has no other."
            raise ConfigError(
                f"The activations of {config.model_type} models exceed the range of float16. {cure}"
            )
    if args.dtype != "auto":
        _require("dtype", args.dtype, platform, "dtypes", backend)
    _require_weight_kinds(args, found.weight_format, platform)
    _require("kv_cache_dtype", args.kv_cache_dtype, platform, "cache_dtypes", backend)
    network = found.network
    entry_caches = network.find(EntryCache) if network else []
    if entry_caches and args.kv_cache_dtype != "auto":
        raise ConfigError(
            f"kv_cache_dtype {args.kv_cache_dtype} is not supported with the sparse attention of "
            f"{config.model_type} models. Leave it out."
        )
    least_block = max((cache.ratio for cache in entry_caches), default=1)
    limits = _resolve_limits(args, config, platform, backend, pooling, least_block)

    attentions = network.find(Attention) if network else []
    needs = _features_of_options(args) | {
        Feature.POOLING: pooling is not None,
        Feature.MEDIA: bool(limits.audio_rows),
        Feature.TRANSFORMERS: network is None,
        Feature.EXPERTS: bool(network and network.find(Experts)),
        Feature.LATENT_ATTENTION: bool(network and network.find(LatentAttention)),
        Feature.SPARSE_ATTENTION: bool(entry_caches),
        Feature.EXTENDED_ATTENTION: any(layer.is_extended for layer in attentions),
    }
    for feature in filter(needs.get, Feature):
        _require_feature(feature, platform, backend)
    backend.require_fit(network.attention_specs if network else ())

    why_unrecordable = None
    if needs[Feature.POOLING] or needs[Feature.TRANSFORMERS]:
        kind = Feature.POOLING if pooling else Feature.TRANSFORMERS
        why_unrecordable = f"{kind.value} are not recorded"
    steps = Steps(why_unrecordable, speculates=args.speculates)
    mode, sizes = resolve_graphs(args.graph_options, platform, backend, limits, steps)
    return Setup(platform, backend, limits, mode, sizes)


def _features_of_options(args: EngineArgs) -> dict[Feature, bool]:
    return {
        Feature.SPECULATION: args.speculates,
        Feature.LORA: args.enable_lora,
        Feature.LOGITS_PROCESSORS: bool(args.logits_processors),
        Feature.DETERMINISTIC: args.deterministic,
        Feature.OFFLOADING: args.offloads,
        Feature.TENSOR_PARALLEL: args.tensor_parallel_size > 1,
        Feature.PIPELINE_PARALLEL: args.pipeline_parallel_size > 1,
        Feature.EXPERT_PARALLEL: args.enable_expert_parallel
        and args.tensor_parallel_size * joined_replicas(args) > 1,
    }


def _resolve_limits(
    args: EngineArgs,
    config: ModelConfig,
    platform: Platform,
    backend: AttentionBackend,
    pooling: Pooling | None,
    least_block: int,
) -> Limits:
    lengths, whole_prompts = pooling or config, bool(pooling and pooling.needs_whole_prompts)
    max_model_len = lengths.default_context_length
    if args.max_model_len is not None and args.max_model_len > 0:
        if args.max_model_len > lengths.context_length:
            raise ConfigError(
                f"max_model_len is {args.max_model_len}, but {args.model} was made for "
                f"{lengths.context_length} tokens. Lower it, or to go past that at a cost in "
                "quality, raise max_position_embeddings in hf_overrides."
            )
        max_model_len = args.max_model_len
    usual = platform.default_block_size
    nearest = min(backend.block_sizes or (usual,), key=lambda size: abs(size - usual))
    block_size = args.block_size or max(nearest, least_block)
    if block_size < least_block:
        raise ConfigError(
            f"block_size is {block_size}, but {args.model} pools {least_block} positions into one "
            f"entry of its cache. Set it to {least_block} or more, or leave it out."
        )
    _require("block_size", block_size, platform, "block_sizes", backend)
    max_tokens = args.max_num_batched_tokens or platform.default_max_num_batched_tokens
    if whole_prompts:
        max_tokens = max(max_tokens, max_model_len)
    return Limits(
        max_model_len=max_model_len,
        max_num_seqs=min(args.max_num_seqs or platform.default_max_num_seqs, max_tokens),
        max_num_batched_tokens=max_tokens,
        block_size=block_size,
        memory_utilization=args.gpu_memory_utilization or platform.default_memory_utilization,
        whole_prompts=whole_prompts,
        audio_rows=speech.num_rows if (speech := read_speech(config)) else 0,
    )


def _require(
    option: str,
    value: object,
    platform: Platform,
    declared_as: str,
    backend: AttentionBackend | None = None,
) -> None:
    choices, where = getattr(platform, declared_as), f"on platform {platform.name!r}"
    if backend and (narrower := getattr(backend, declared_as)) is not None:
        if value in choices:
            where += f" with attention_backend {backend.name}"
        choices = [choice for choice in choices if choice in narrower]
    if value not in choices:
        cure = f"Choose from: {', '.join(map(str, choices))}." if choices else "Leave it out."
        raise ConfigError(f"{option} {value} is not supported {where}. {cure}")


def _require_weight_kinds(args: EngineArgs, weights: WeightFormat, platform: Platform) -> None:
    if weights.rounding:
        _require("quantization", weights.rounding, platform, "weight_kinds")
    elif lacking := [kind for kind in weights.kinds if kind not in platform.weight_kinds]:
        raise ConfigError(
            f"{args.model} has {' and '.join(lacking)} weights, which "
            f"are not supported on platform {platform.name!r}. Use a checkpoint in "
            f"{' or '.join([*platform.weight_kinds, 'floats'])}."
        )


def _require_feature(feature: Feature, platform: Platform, backend: AttentionBackend) -> None:
    if feature not in platform.features:
        has = ", ".join(other.value for other in Feature if other in platform.features)
        raise ConfigError(
            f"Platform {platform.name!r} does not support {feature.value}. Beyond plain "
            f"generation it supports: {has or 'nothing'}. Do without, or use another platform."
        )
    if feature in backend.lacks:
        able = [other.name for other in platform.list_backends() if feature not in other.lacks]
        raise ConfigError(
            f"attention_backend {backend.name} does not support {feature.value}. "
            f"Choose from: {', '.join(able)}."
        )
