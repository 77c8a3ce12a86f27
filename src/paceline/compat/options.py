"""vLLM's options, flags and environment variables that paceline lacks, and the fate of each."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from paceline.checks import did_you_mean, shown
from paceline.exceptions import ConfigError

logger = logging.getLogger(__name__)


class Lacking(NamedTuple):
    """Options that paceline does without, for one reason."""

    reason: str
    # The values that are accepted for each option, since paceline behaves that way anyway.
    options: dict[str, tuple[Any, ...] | None]


HARMLESS = None  # every value is accepted
OFF = (False,)
EMPTY: tuple[Any, ...] = ({}, [], "", "{}")

LACKING = (
    Lacking(
        "paceline splits a model by tensor, pipeline, expert and data parallelism, "
        "and spans machines through Ray",
        {
            "data_parallel_size_local": (1,),
            "decode_context_parallel_size": (1,),
            "prefill_context_parallel_size": (1,),
            "enable_eplb": OFF,
            "eplb_config": HARMLESS,  # it is read only with enable_eplb
            "nnodes": (1,),
            "node_rank": (0,),
            "master_addr": HARMLESS,
            "master_port": HARMLESS,
            "disable_custom_all_reduce": HARMLESS,
            "max_parallel_loading_workers": HARMLESS,
            "data_parallel_backend": ("mp",),
            "data_parallel_hybrid_lb": OFF,
            "data_parallel_external_lb": OFF,
            "numa_bind": OFF,
            "enable_dbo": HARMLESS,
            "dbo_decode_token_threshold": HARMLESS,
            "dbo_prefill_token_threshold": HARMLESS,
            "dcp_comm_backend": HARMLESS,
            "cp_kv_cache_interleave_size": HARMLESS,
            "worker_cls": ("auto",),
        },
    ),
    Lacking(
        "paceline has its own kernels and graphs, and no compiler (see compilation_config)",
        {
            "attention_config": HARMLESS,
            "kernel_config": HARMLESS,
            "moe_backend": HARMLESS,
            "linear_backend": HARMLESS,
            "gdn_prefill_backend": HARMLESS,
            "sparse_indexer_topk_backend": HARMLESS,
            "enable_flashinfer_autotune": HARMLESS,
            "disable_flashinfer_autotune": HARMLESS,
            "disable_cascade_attn": HARMLESS,
            "monokernel": HARMLESS,
            "enable_cumem_allocator": HARMLESS,
            "enable_batch_sharded_sampling": HARMLESS,
        },
    ),
    Lacking(
        "paceline has one loader, and each rank reads only its own part",
        {
            "safetensors_load_strategy": HARMLESS,
            "enable_ep_weight_filter": HARMLESS,
        },
    ),
    Lacking(
        "paceline always chunks long prompts and overlaps scheduling with the device",
        {
            "enable_chunked_prefill": HARMLESS,
            "disable_chunked_mm_input": HARMLESS,
            "async_scheduling": HARMLESS,
            "long_prefill_token_threshold": HARMLESS,
            "long_prefill_token_threshold_adaptive": HARMLESS,
            "scheduler_cls": (),
        },
    ),
    Lacking(
        "paceline keeps weights on the device, and offloads only its cache, with "
        "kv_offloading_size and kv_store",
        {
            "kv_offloading_backend": ("native",),
            "prefix_caching_hash_algo": HARMLESS,
            "disable_hybrid_kv_cache_manager": HARMLESS,
            "cpu_offload_gb": (0,),
            "kv_events_config": EMPTY,
            "disable_sliding_window": OFF,
        },
    ),
    Lacking(
        "paceline keeps recurrent state in float32, and takes its snapshots at block boundaries",
        {
            "mamba_backend": HARMLESS,
            "mamba_cache_mode": HARMLESS,
            "mamba_ssu_algorithm": HARMLESS,
            "use_replayssm": HARMLESS,
            "enable_mamba_cache_stochastic_rounding": HARMLESS,
            "mamba_cache_philox_rounds": HARMLESS,
            "enable_mamba_shared_prefix_checkpoint": HARMLESS,
            "prefix_cache_retention_interval": HARMLESS,
            "prefix_match_unit": HARMLESS,
            "mamba_block_size": HARMLESS,
            "mamba_cache_dtype": HARMLESS,
            "mamba_ssm_cache_dtype": HARMLESS,
        },
    ),
    Lacking(
        "it is a key of structured_outputs_config, without the prefix guided_decoding_",
        {
            "guided_decoding_backend": (),
            "guided_decoding_disable_any_whitespace": (),
            "guided_decoding_disable_additional_properties": (),
            "guided_decoding_disable_fallback": (),
        },
    ),
    Lacking(
        "paceline returns only what the model draws, with its logprobs",
        {"enable_return_routed_experts": OFF},
    ),
    Lacking("any request may set trace_decode_token_ids", {"enable_trace_replay": HARMLESS}),
    Lacking("the KV cache's size is settled at start-up", {"enable_extensible_kv_cache": OFF}),
    Lacking(
        "adapters take the model's dtype, and are split as the model is",
        {"lora_dtype": ("auto",), "fully_sharded_loras": OFF},
    ),
    Lacking(
        "adapters are named by the HTTP server, and the Python API takes lora_request",
        {"lora_modules": EMPTY},
    ),
    Lacking(
        "tool calls are parsed by the HTTP server, and the Python API returns their text",
        {"enable_auto_tool_choice": OFF, "tool_call_parser": EMPTY},
    ),
    Lacking("paceline takes no embeddings", {"enable_prompt_embeds": OFF, "enable_mm_embeds": OFF}),
    Lacking("mm_processor_kwargs sets how video is sampled", {"media_io_kwargs": EMPTY}),
    Lacking(
        "paceline chooses how encoders run, and where their inputs are kept",
        {
            "mm_encoder_tp_mode": HARMLESS,
            "mm_encoder_attn_backend": HARMLESS,
            "mm_processor_cache_type": HARMLESS,
            "renderer_num_workers": HARMLESS,
            "video_pruning_rate": (0,),
            "skip_mm_profiling": HARMLESS,
            "interleave_mm_strings": HARMLESS,
        },
    ),
    Lacking(
        "paceline reads config.json, whose values hf_overrides can replace",
        {
            "hf_config_path": (),
            "config_format": ("auto", "hf", "mistral"),
            "code_revision": (),
            "use_tqdm_on_load": HARMLESS,
        },
    ),
    Lacking("the hub's token comes from HF_TOKEN or `hf auth login`", {"hf_token": (True,)}),
    Lacking("stream_interval is a field of each request", {"stream_interval": HARMLESS}),
    Lacking(
        "only the server logs and traces requests",
        {
            "enable_log_requests": OFF,
            "max_log_len": HARMLESS,
            "otlp_traces_endpoint": (),
        },
    ),
)

SERVER_LACKING = (
    Lacking(
        "paceline always does this",
        {
            "enable_scale_out": HARMLESS,
            "enable_server_load_tracking": HARMLESS,
            "enable_request_id_headers": HARMLESS,
            "log_error_stack": HARMLESS,
            "trust_request_mm_kwargs": (True,),
        },
    ),
    Lacking(
        "paceline runs one HTTP process, which starts its own engines",
        {"api_server_count": (1,), "headless": OFF},
    ),
    Lacking("a trace always has all of its times", {"collect_detailed_traces": HARMLESS}),
    Lacking("--max-num-queued-reqs bounds the queue", {"max_num_queued_tokens": ()}),
    Lacking(
        "paceline's parsers are built in, and it refuses the name of any other",
        {"tool_parser_plugin": HARMLESS, "reasoning_parser_plugin": HARMLESS},
    ),
    Lacking("paceline runs no tools itself", {"tool_server": ()}),
    Lacking(
        "replies have the role 'assistant', and templates are given each message's text",
        {"response_role": ("assistant",), "chat_template_content_format": ("auto", "string")},
    ),
    Lacking(
        "paceline's HTTP layer has no such setting",
        {
            "middleware": EMPTY,
            "enable_ssl_refresh": OFF,
            "ssl_ciphers": (),
            "enable_tokenizer_info_endpoint": OFF,
            "enable_log_outputs": OFF,
            "enable_offline_docs": HARMLESS,
            "show_hidden_metrics_for_version": HARMLESS,
            "h11_max_incomplete_event_size": HARMLESS,
            "h11_max_header_count": HARMLESS,
        },
    ),
)

SHORT_FLAGS = {
    "-ac": "attention_config",
    "-asc": "api_server_count",
    "-cc": "compilation_config",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-O": "optimization_level",
    "-pp": "pipeline_parallel_size",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
}

# Read elsewhere in paceline, or asking for what it always does.
_HONOURED_VARIABLES = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    "VLLM_API_KEY",
    "VLLM_BATCH_INVARIANT",
    "VLLM_ENABLE_RESPONSES_API_STORE",
    "VLLM_HOST_IP",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE",
    "VLLM_SERVER_DEV_MODE",
    "VLLM_LOGGING_CONFIG_PATH",
    "VLLM_LOGGING_LEVEL",
    "VLLM_NO_USAGE_STATS",
    "VLLM_DO_NOT_TRACK",
}
_VARIABLE_CURES = {
    "VLLM_CPU_KVCACHE_SPACE": "kv_cache_memory_bytes",
    "VLLM_CPU_OMP_THREADS_BIND": "cpu_threads",
    "VLLM_TARGET_DEVICE": "platform",
    "VLLM_ROCM_USE_AITER": "attention_backend",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "hf_overrides with max_position_embeddings",
}


def accept_or_refuse(
    name: str, value: Any, our_options: Iterable[str], lacking: Sequence[Lacking] = LACKING
) -> None:
    """Accept, with a note, an option that paceline does not have, or raise ConfigError."""
    group = next((group for group in lacking if name in group.options), None)
    if group is None:
        taken = (
            n for group in lacking for n, values in group.options.items() if values is HARMLESS
        )
        known = [*our_options, *taken]  # a hint must not lead to a refusal
        raise ConfigError(f"paceline has no option {shown(name)}.{did_you_mean(name, known)}")
    if value is None:
        return
    neutral = group.options[name]
    given = name if name == "hf_token" else f"{name}={shown(value)}"  # a secret stays unprinted
    if neutral is not HARMLESS and not any(_same(value, other) for other in neutral):
        raise ConfigError(f"{given} is not supported: {group.reason}. Leave it out.")
    logger.info("%s has no effect: %s.", given, group.reason)


def _same(value: Any, neutral: Any) -> bool:
    """A flag's value may still be text, such as "False"."""
    as_text = isinstance(value, str) and value.lower() == str(neutral).lower()
    return as_text or bool(value == neutral)


def warn_about_variables() -> None:
    for name in sorted(os.environ):
        if name.startswith("VLLM_") and name not in _HONOURED_VARIABLES:
            cure = f" Use the option {_VARIABLE_CURES[name]}." if name in _VARIABLE_CURES else ""
            logger.warning("The variable %s has no effect in paceline.%s", name, cure)
