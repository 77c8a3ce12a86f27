"""`EngineArgs`: every engine option, once. The command line's flags are made from it."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass
class EngineArgs:
    model: str = field(metadata={"help": "A Hugging Face model name, or a folder."})
    _: KW_ONLY
    revision: str | None = _option(None, "The branch, tag or commit of a hub model.")
    download_dir: str | None = _option(None, "Where hub models are cached.")
    load_format: Literal["auto", "safetensors", "dummy"] = _option(
        "auto", "'dummy' fills the model with random values, and reads only config.json."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _option(
        "auto", "The weights' type. 'auto' keeps the checkpoint's; a GPU narrows float32."
    )
    hf_overrides: dict[str, Any] | None = _option(None, "Values that replace config.json's.")
    max_model_len: int | None = _option(
        None, "Most tokens in a prompt and its output. Default: the model's; -1: what fits."
    )
    seed: int = _option(0, "Seeds dummy weights, and requests that have no seed of their own.")
    skip_tokenizer_init: bool = _option(False, "Load no tokenizer: token ids in and out.")
    max_logprobs: int = _option(20, "Most logprobs a request may ask for; -1 for no limit.")
    logprobs_mode: Literal[
        "raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"
    ] = _option("raw_logprobs", "What logprobs report: before or after the sampling settings.")
    logits_processors: list[str | type] | None = _option(
        None, "Custom logits processors, as classes or 'module:Class'."
    )

    platform: Literal["auto", "cpu", "cuda", "reference"] = _option("auto", "The hardware to use.")
    cpu_threads: int | None = _option(None, "Threads for CPU kernels. Default: usable cores.")
    enforce_eager: bool = _option(False, "Do not record and replay steps as graphs.")

    gpu_memory_utilization: float | None = _option(
        None, "The engine's share of the device's memory. Default: 0.92 on a GPU, 0.5 on a CPU."
    )
    kv_cache_memory_bytes: int | None = _option(None, "The KV cache's size, in place of a share.")
    num_gpu_blocks_override: int | None = _option(None, "The KV cache's size in blocks.")
    block_size: int | None = _option(None, "Tokens in a cache block. Default: the platform's.")
    enable_prefix_caching: bool = _option(True, "Reuse the cache across shared prompt prefixes.")

    max_num_batched_tokens: int | None = _option(None, "Most tokens in one step.")
    max_num_seqs: int | None = _option(None, "Most sequences running at once.")
    scheduling_policy: Literal["fcfs", "priority"] = _option(
        "fcfs", "Serve in order of arrival, or by each request's priority (lower first)."
    )
