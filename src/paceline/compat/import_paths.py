"""vLLM's import paths, so that a script needs only `vllm` changed to `paceline`."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_PROCESSORS = ("AdapterLogitsProcessor", "BatchUpdate", "LogitsProcessor", "MoveDirectionality")
_SLOT_PROCESSORS = ("LogitsContext", "LogitsProcessor", "LogitsProcRequestState")
_DATA_SETS = ("SampleRequest", "add_dataset_parser", "get_samples")
_PRODUCER = "packed_nccl_broadcast_producer"
_REQUESTS = ("WeightTransferInitRequest", "WeightTransferUpdateRequest")

# vLLM's module: (ours, the names it offers). Both are relative to the package.
ALIASES: dict[str, tuple[str, tuple[str, ...]]] = {
    "beam_search": ("requests.beams", ("BeamSearchOutput", "BeamSearchSequence")),
    "benchmarks.datasets": ("cli.bench.script_workload", _DATA_SETS),
    "config.compilation": ("config.graphs", ("CompilationConfig", "CUDAGraphMode")),
    "config.reasoning": ("config.structured", ("ReasoningConfig",)),
    "config.structured_outputs": ("config.structured", ("StructuredOutputsConfig",)),
    "distributed.weight_transfer.base": ("compat.trainers", _REQUESTS),
    "distributed.weight_transfer.nccl_common": ("transfer.trainer", ("trainer_init",)),
    "distributed.weight_transfer.packed_tensor": ("transfer.trainer", (_PRODUCER,)),
    "engine.arg_utils": ("config.args", ("AsyncEngineArgs", "EngineArgs")),
    "engine.async_llm_engine": ("api.async_llm", ("AsyncLLMEngine",)),
    "engine.llm_engine": ("api.llm_engine", ("LLMEngine",)),
    "entrypoints.llm": ("api.llm", ("LLM",)),
    "logger": ("compat.scripts", ("init_logger",)),
    "model_executor.model_loader": ("compat.scripts", ("ShardedStateLoader",)),
    "renderers.hf": ("compat.scripts", ("resolve_chat_template",)),
    "tokenizers": ("text.auto", ("cached_tokenizer_from_config", "get_tokenizer")),
    "utils": ("requests.request", ("random_uuid",)),
    "utils.argparse_utils": ("compat.scripts", ("FlexibleArgumentParser",)),
    "utils.gpu_sync_debug": ("compat.scripts", ("gpu_sync_allowed",)),
    "utils.network_utils": ("transfer.trainer", ("get_ip", "get_open_port")),
    "utils.print_utils": ("compat.scripts", ("print_embeddings",)),
    "utils.torch_utils": ("compat.scripts", ("async_tensor_h2d",)),
    "v1.engine.async_llm": ("api.async_llm", ("AsyncLLM",)),
    "v1.engine.exceptions": ("exceptions", ("EngineDeadError",)),
    "v1.engine.llm_engine": ("api.llm_engine", ("LLMEngine",)),
    "v1.metrics.reader": ("compat.metrics", ("Counter", "Gauge", "Histogram", "Metric", "Vector")),
    "v1.sample.logits_processor": ("sampling.custom", _PROCESSORS),
    "v1.worker.gpu.sample.logits_processor": ("compat.slot_processors", _SLOT_PROCESSORS),
}


class _AliasImporter:
    """Finds and loads the aliases, and the empty packages above them."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package == "paceline" and any(f"{alias}.".startswith(f"{inner}.") for alias in ALIASES):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        home, names = ALIASES.get(module.__name__.removeprefix("paceline."), ("", ()))
        for name in names:
            setattr(module, name, getattr(import_module(f"paceline.{home}"), name))


def install_aliases() -> None:
    sys.meta_path.append(_AliasImporter())  # last, so that real modules win
