"""`EngineArgs`: every engine option, once. The command line's flags are made from it."""

# ruff: noqa: RUF009  (`_option` makes a field, not a shared default)

import argparse
import os
from dataclasses import KW_ONLY, MISSING, dataclass, field, fields
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from paceline import checks
from paceline.compat.options import LACKING, accept_or_refuse
from paceline.compat.values import replace_values
from paceline.config import (
    flag_values,
    graphs,
    hardware,
    kv_transfer,
    media,
    option_types,
    parallel,
    pooler,
    profiler,
    speculation,
    structured,
    weight_transfer,
)
from paceline.config.option_types import Count, JsonObject, Natural, Seconds, Share, Size, Text
from paceline.exceptions import ConfigError

_SCRIPTS_MODEL = "Qwen/Qwen3-0.6B"  # as in vLLM, for a script that is given no --model
_Ranks = Annotated[int, Meta(ge=1, le=parallel.MAX_RANKS), option_types.from_digits]


def _option(default: Any, help: str, read: option_types.Reader | None = None) -> Any:
    """A value is checked by the field's type, or by `read` where a type cannot say enough."""
    return field(default=default, metadata={"help": help, "read": read})


class _TakesVllmOptions(type):
    """Takes out vLLM's keywords that are not fields, before the constructor sees them."""

    def __call__(cls: Any, /, *args: Any, **options: Any) -> Any:
        ours = cls.__dataclass_fields__
        with checks.of_options():
            hardware.move_attention_config(options)
            structured.move_reasoning_parser(options)
        replace_values(options)
        for name in [name for name in options if name not in ours]:
            accept_or_refuse(name, options.pop(name), ours)
        return super().__call__(*args, **options)


@dataclass
class EngineArgs(metaclass=_TakesVllmOptions):
    """None stands for an option's default. A wrong option raises ConfigError."""

    model: Text = field(metadata={"help": "A Hugging Face model name, a folder or a GGUF file."})
    _: KW_ONLY
    revision: Text | None = _option(None, "The branch, tag or commit of a hub model.")
    download_dir: Text | None = _option(None, "Where hub models are cached.")
    load_format: Literal["auto", "safetensors", "pt", "sharded_state", "dummy"] = _option(
        "auto",
        "'sharded_state' reads what save_sharded_state wrote. "
        "'dummy' fills the model with random values, and reads no weights.",
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _option(
        "auto",
        "The weights' type. 'auto' keeps the checkpoint's; a GPU narrows float32.",
        option_types.dtype_name,
    )
    quantization: str | None = _option(
        None,
        "'int8', 'int4' or 'fp8' shrinks weights as they load. A quantized checkpoint needs none.",
        option_types.quantization,
    )
    model_impl: Literal["auto", "paceline", "transformers"] = _option(
        "auto",
        "'auto' runs a family that is not built in through transformers.",
        option_types.model_impl,
    )
    hf_overrides: JsonObject | None = _option(None, "Values that replace config.json's.")
    max_model_len: int | None = _option(
        None,
        "Most tokens in a prompt and its output. Default: the model's; -1: what fits.",
        option_types.size_or_auto,
    )
    served_model_name: list[str] | None = _option(
        None, "The names that the HTTP API answers to. Default: the model's.", option_types.texts
    )
    trust_remote_code: bool = _option(
        False, "Let transformers run the Python code that comes with a model."
    )

    runner: Literal["auto", "generate", "pooling"] = _option(
        "auto", "'pooling' gives embeddings or scores. 'auto' goes by the model's files."
    )
    convert: Literal["auto", "none", "embed", "classify"] = _option(
        "auto", "'embed' takes embeddings from a model that was made for something else."
    )
    pooler_config: dict[str, Any] | None = _option(
        None,
        "Keys: task (embed, token_embed or classify), pooling_type (CLS, LAST, MEAN or MAX) and "
        "use_activation.",
        pooler.read_pooler_config,
    )

    tokenizer: Text | None = _option(
        None, "The tokenizer's hub name or folder. Default: the model's."
    )
    tokenizer_mode: Literal["auto", "hf", "mistral"] = _option(
        "auto", "'hf' reads tokenizer.json; 'mistral' reads mistral-common's files."
    )
    tokenizer_revision: Text | None = _option(
        None, "The tokenizer's branch, tag or commit. Default: the model's."
    )
    skip_tokenizer_init: bool = field(
        default=False,
        metadata={"help": "Load no tokenizer: token ids in and out.", "also": ("--tokens-only",)},
    )
    chat_template: Text | None = _option(
        None, "A Jinja chat template, or its file, in place of the model's."
    )

    language_model_only: bool = _option(
        False, "Load only the text model of a multimodal checkpoint, and refuse images and video."
    )
    limit_mm_per_prompt: dict[str, Any] | None = _option(
        None,
        'Most items of each kind in a prompt, such as {"image": 4, "video": 0}. Default: 999.',
        media.read_limits,
    )
    mm_processor_kwargs: JsonObject | None = _option(
        None, "Settings for resizing images and sampling video, such as max_pixels and fps."
    )
    mm_processor_cache_gb: Annotated[float, Meta(ge=0, le=2**20)] | None = _option(
        None, "GiB of resized images kept for reuse. Default: 1/32 of the memory, and at most 4."
    )
    allowed_media_domains: list[str] | None = _option(
        None,
        "The only hosts that media is fetched from. One named in full may have a private address. "
        "Default: *, any public host.",
        media.read_domains,
    )
    allowed_local_media_path: str | None = _option(
        None, "The folder that file:// URLs may lead into.", option_types.optional_text
    )

    generation_config: Text = _option(
        "auto",
        "Where sampling defaults come from: 'auto' for the model's generation_config.json, "
        "'vllm' for none, or a folder that holds one.",
    )
    override_generation_config: JsonObject | None = _option(
        None, "Sampling defaults that replace those."
    )
    seed: Natural | None = _option(
        None,
        "Seeds requests that have no seed of their own, and dummy weights. "
        "Default: a new one, which is logged; 0 for LLM, bench and dummy weights.",
    )
    max_logprobs: Annotated[int, Meta(ge=-1, le=checks.INT64_MAX)] = _option(
        20, "Most logprobs a request may ask for; -1 for no limit."
    )
    logprobs_mode: Literal[
        "raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"
    ] = _option("raw_logprobs", "What logprobs report: before or after the sampling settings.")
    logits_processors: list[str | type] | None = _option(
        None, "Custom logits processors, as classes or 'module:Class'.", option_types.classes
    )

    structured_outputs_config: dict[str, Any] | None = _option(
        None,
        "Keys: backend, disable_any_whitespace, disable_additional_properties, disable_fallback, "
        "enable_in_reasoning, reasoning_parser and compile_timeout.",
        structured.read_structured_outputs,
    )
    reasoning_parser: str | None = _option(
        None, "How the model marks its reasoning, such as qwen3.", option_types.optional_text
    )
    reasoning_config: dict[str, Any] | None = _option(
        None,
        "Other reasoning markers: reasoning_start_str and reasoning_end_str.",
        structured.read_reasoning,
    )

    speculative_config: dict[str, Any] | None = _option(
        None,
        "Speculative decoding. Keys: method (such as suffix, mtp, eagle3 or none), model, "
        "num_speculative_tokens and more.",
        speculation.read_speculative_config,
    )
    spec_method: str | None = _option(
        None, "Short for speculative_config's method.", speculation.read_method
    )
    spec_model: str | None = _option(
        None, "Short for speculative_config's model.", option_types.optional_text
    )
    spec_tokens: speculation.DraftLength | None = _option(
        None, "Short for speculative_config's num_speculative_tokens."
    )

    enable_lora: bool = _option(False, "Let requests run with LoRA adapters.")
    max_loras: Annotated[int, Meta(ge=1, le=256)] = _option(1, "Most adapters in one step.")
    max_lora_rank: Annotated[int, Meta(ge=1, le=512)] = _option(
        16, "The highest rank of any adapter."
    )
    max_cpu_loras: Count | None = _option(None, "Adapters kept in host memory. Default: max_loras.")

    platform: str = _option(
        "auto",
        "The hardware: cpu, cuda, rocm, tpu, ascend, reference, or a plugin's name.",
        hardware.platform,
    )
    attention_backend: str = _option(
        "auto", "How attention runs. `paceline doctor` lists them.", hardware.attention_backend
    )
    deterministic: bool = _option(
        False, "Make a request's results independent of its batch. Or set VLLM_BATCH_INVARIANT=1."
    )
    cpu_threads: Annotated[int, Meta(ge=1, le=1024)] | None = _option(
        None, "Threads for CPU kernels. Default: usable cores."
    )
    cpu_bfloat16_dot: bool = _option(
        False, "On a CPU with AVX-512 BF16, round activations to bfloat16, for a faster prefill."
    )
    enforce_eager: bool = _option(False, "Do not record and replay steps as graphs.")
    compilation_config: dict[str, Any] | None = _option(
        None,
        "Keys: cudagraph_mode (NONE, PIECEWISE, FULL, FULL_DECODE_ONLY or FULL_AND_PIECEWISE), "
        "cudagraph_capture_sizes and max_cudagraph_capture_size.",
        graphs.read_compilation_config,
    )
    optimization_level: int | None = _option(
        None, "0 records no graphs, and 1 only pieces. Default: 2.", graphs.optimization_level
    )
    cudagraph_capture_sizes: list[int] | None = _option(
        None, "The step sizes that get graphs. Default: the platform's.", graphs.capture_sizes
    )
    max_cudagraph_capture_size: int | None = _option(
        None, "The largest step size that gets a graph.", graphs.largest_size
    )

    tensor_parallel_size: _Ranks = _option(1, "Devices that each layer is split over.")
    pipeline_parallel_size: _Ranks = _option(1, "Stages that the layers are divided into.")
    data_parallel_size: _Ranks = _option(1, "Replicas of the model behind one API.")
    enable_expert_parallel: bool = _option(
        False, "Give each rank whole experts, not a slice of each. Replicas then share them."
    )
    all2all_backend: str = _option(
        "auto",
        "How tokens reach experts: 'allgather_reducescatter' or 'all_to_all'. "
        "'auto' leaves it to the platform.",
        parallel.read_expert_method,
    )
    distributed_executor_backend: str = _option(
        "auto",
        "Where ranks run: 'uni' (this process), 'mp' (local processes), 'ray', or "
        "'external_launcher' (torchrun's processes). 'auto' is 'uni' for one rank, else 'mp'.",
        parallel.read_executor,
    )
    device_ids: list[int] | None = _option(
        None,
        "Each rank's device, such as 2,3. Default: the first ones, in order.",
        parallel.read_device_ids,
    )
    distributed_timeout_seconds: Seconds = _option(
        20.0, "How long a step may make no progress before a rank counts as stuck."
    )
    worker_extension_cls: str | None = _option(
        None,
        "A class, as 'module.Class', whose methods collective_rpc can call on each worker.",
        option_types.optional_text,
    )
    enable_sleep_mode: bool = _option(
        False, "Sleep in place: keep the process and its graphs, and wake each tag's part alone."
    )
    weight_transfer_config: dict[str, Any] | None = _option(
        None,
        "Let a trainer send weights. Keys: backend (nccl, gloo, ipc or inproc) and timeout.",
        weight_transfer.read_weight_transfer_config,
    )

    gpu_memory_utilization: Share | None = _option(
        None, "The engine's share of the device's memory. Default: 0.92 on a GPU, 0.5 on a CPU."
    )
    kv_cache_memory_bytes: Size | None = _option(None, "The KV cache's size, in place of a share.")
    kv_cache_dtype: Literal["auto", "fp8"] = _option(
        "auto",
        "'fp8' halves the KV cache on a GPU, at some cost in quality.",
        option_types.cache_type,
    )
    num_gpu_blocks_override: Count | None = _option(None, "The KV cache's size in blocks.")
    block_size: Annotated[int, Meta(ge=1, le=4096)] | None = _option(
        None, "Tokens in a cache block. Default: the platform's."
    )
    enable_prefix_caching: bool = _option(True, "Reuse the cache across shared prompt prefixes.")
    kv_offloading_size: Annotated[float, Meta(ge=0, le=2**20)] | None = _option(
        None, "GiB of host memory for prefixes that the KV cache has no room for, over all ranks."
    )
    kv_store: str | None = _option(
        None,
        "A folder that keeps cached prefixes across restarts. Replicas can share it.",
        option_types.absolute_path,
    )
    kv_store_size: Annotated[float, Meta(gt=0, le=2**30)] | None = _option(
        None, "The most GiB in that folder. Default: 32."
    )
    kv_transfer_config: dict[str, Any] | None = _option(
        None,
        "vLLM's names for those tiers. Keys: kv_connector (ExampleConnector or "
        "OffloadingConnector), kv_role and kv_connector_extra_config.",
        kv_transfer.read_kv_transfer_config,
    )

    max_num_batched_tokens: Size | None = _option(None, "Most tokens in one step.")
    max_num_seqs: Count | None = _option(None, "Most sequences running at once.")
    scheduling_policy: Literal["fcfs", "priority"] = _option(
        "fcfs", "Serve in order of arrival, or by each request's priority (lower first)."
    )
    disable_log_stats: bool = _option(False, "Log no line of statistics while under load.")
    profiler_config: dict[str, Any] | None = _option(
        None,
        "Allow start_profile and stop_profile. Keys: profiler (torch) and torch_profiler_dir.",
        profiler.read_profiler_config,
    )
    max_engine_restarts: Natural = _option(
        10, "Restarts of a failed engine before giving up. 0 turns them off."
    )
    engine_stall_timeout: Seconds = _option(
        20.0,
        "Seconds without progress before an engine is replaced; ten times that if it is computing.",
    )

    @classmethod
    def from_options(cls, model: Any, **options: Any) -> Self:
        """The constructor, for options known only at run time. Both take vLLM's options too."""
        return cls(model, **options)

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Give a script's parser a flag for each option. `LLM(**vars(args))` takes the result."""
        flag_values.add_flags(parser, fields(EngineArgs), _SCRIPTS_MODEL)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """The script's own flags are passed over."""
        names = {*cls.__dataclass_fields__, *(name for one in LACKING for name in one.options)}
        return cls(**{name: value for name, value in vars(args).items() if name in names})

    @property
    def structured_outputs(self) -> structured.StructuredOutputsConfig:
        """`structured_outputs_config`, with its defaults."""
        return structured.StructuredOutputsConfig(**(self.structured_outputs_config or {}))

    @property
    def graph_options(self) -> graphs.GraphOptions:
        """What the options that concern graphs ask for, taken together."""
        shortcuts = {
            "cudagraph_capture_sizes": self.cudagraph_capture_sizes,
            "max_cudagraph_capture_size": self.max_cudagraph_capture_size,
        }
        config = self.compilation_config or {}
        return graphs.combine(config, shortcuts, self.optimization_level, self.enforce_eager)

    @property
    def offloads(self) -> bool:
        return bool(self.kv_offloading_size or self.kv_store)

    @property
    def kv_role(self) -> str:
        return str((self.kv_transfer_config or {}).get("kv_role", "kv_both"))

    @property
    def speculates(self) -> bool:
        return bool(speculation.combine(self))

    def media_limit(self, kind: str) -> int:
        """The most images or videos in one prompt."""
        limits: dict[str, int] = self.limit_mm_per_prompt or {}
        return 0 if self.language_model_only else limits.get(kind, media.DEFAULT_LIMIT)

    def __post_init__(self) -> None:
        with checks.of_options():
            for option in fields(self):
                value = getattr(self, option.name)
                is_left_out = value is None and option.default is not MISSING
                value = option.default if is_left_out else option_types.read_field(option, value)
                setattr(self, option.name, value)
        if os.environ.get("VLLM_BATCH_INVARIANT", "").strip().lower() in ("1", "true"):
            self.deterministic = True
        kv_transfer.set_tiers(self)
        self._check_together()

    def _check_together(self) -> None:
        _ = self.graph_options, self.speculates  # each refuses settings that disagree
        if self.max_model_len == 1:
            raise ConfigError("max_model_len must be at least 2: a prompt token and a new one.")
        if self.skip_tokenizer_init and self.chat_template is not None:
            raise ConfigError("chat_template needs a tokenizer. Leave out skip_tokenizer_init.")
        if self.offloads and not self.enable_prefix_caching:
            raise ConfigError(
                "kv_offloading_size, kv_store and kv_transfer_config extend the prefix cache. "
                "Leave them out, or leave enable_prefix_caching on."
            )
        if self.kv_store_size is not None and self.kv_store is None:
            raise ConfigError("kv_store_size needs kv_store, the folder that it limits.")
        if self.max_cpu_loras is not None and self.max_cpu_loras < self.max_loras:
            raise ConfigError(f"max_cpu_loras must be at least max_loras ({self.max_loras}).")
        if nested := self.structured_outputs.reasoning_parser:
            if self.reasoning_parser not in (None, nested):
                raise ConfigError(
                    "reasoning_parser differs from the one in structured_outputs_config. Set one."
                )
            self.reasoning_parser = nested
        parallel.check_together(self)


AsyncEngineArgs = EngineArgs


# These change a result no more than its batch does, so what one engine stored is good for another.
RUNNING_OPTIONS = frozenset(
    {
        *("enable_lora", "max_loras", "max_cpu_loras", "mm_processor_cache_gb", "cpu_threads"),
        *("enforce_eager", "compilation_config", "optimization_level", "cudagraph_capture_sizes"),
        *("max_cudagraph_capture_size", "max_num_batched_tokens", "max_num_seqs"),
        *("scheduling_policy", "data_parallel_size", "distributed_executor_backend", "device_ids"),
        *("distributed_timeout_seconds", "max_engine_restarts", "engine_stall_timeout"),
        *("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"),
        *("kv_offloading_size", "kv_store", "kv_store_size", "enable_sleep_mode"),
        *("kv_transfer_config", "weight_transfer_config", "disable_log_stats", "profiler_config"),
    }
)
