"""The settings that sentence-transformers saves beside a model.

Each one that can change an embedding or a score is honoured, or else refused by name.
"""

import json
from dataclasses import replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from paceline.config.files import ModelFiles
from paceline.config.model import ModelConfig
from paceline.exceptions import ModelLoadError

if TYPE_CHECKING:
    from paceline.config.pooling import Pooling

_MODEL_FILE = "config_sentence_transformers.json"
_UNSUPPORTED = "left out: paceline does not support it"
_MODULES = ["Transformer", "Pooling", "Normalize"]
# As sentence-transformers names them: in `pooling_mode`, or in an older `pooling_mode_*` flag.
_MODES = {"cls": "CLS", "mean": "MEAN", "max": "MAX", "lasttoken": "LAST"}
_MODES |= {"cls_token": "CLS", "mean_tokens": "MEAN", "max_tokens": "MAX"}
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
# For each task: the model_type, the transformer_task, the network's output and the module's.
_EXPECTED = {
    "embed": ("SentenceTransformer", "feature-extraction", "last_hidden_state", "token_embeddings"),
    "score": ("CrossEncoder", "sequence-classification", "logits", "scores"),
}
# These choose how a batch is laid out or computed, and leave each text's result alone.
_BATCHING = ("padding", "padding_side", "pad_to_multiple_of", "truncation", "return_tensors")
_LOADING = ("dtype", "torch_dtype", "attn_implementation", "use_cache", "trust_remote_code")
# These apply only to the library's encode_query and encode_document, which have no counterpart.
_PER_TASK = ("query_length", "document_length", "query_expansion")


class _Settings:
    """An object in a model's file. Reading a key removes it, so what is left can be refused."""

    def __init__(self, values: dict[str, Any], file: str, path: str = "") -> None:
        self.values, self._file, self._path = dict(values), file, path

    @classmethod
    def read(cls, files: ModelFiles, name: str) -> "_Settings":
        return cls(files.read_json(name), f"{files.model}'s {name}")

    def take(self, name: str, kind: type, default: Any = None) -> Any:
        value = self.values.pop(name, None)
        if value is not None and type(value) is not kind:
            raise self.wrong(name, value, f"of type {kind.__name__}")
        return default if value is None else value

    def choice(self, name: str, *choices: Any) -> Any:
        """The first is the default."""
        value = self.values.pop(name, None)
        if value is not None and value not in choices:
            raise self.wrong(name, value, " or ".join(map(repr, choices)))
        return choices[0] if value is None else value

    def length(self, name: str, least: int = 2) -> int | None:
        value = self.values.pop(name, None)
        # transformers writes 1e30 for no limit, and some tools rewrite that as a float.
        if value is not None and (type(value) not in (int, float) or not least <= value < 1e99):
            raise self.wrong(name, value, f"an integer of at least {least}")
        return value and int(value)

    def section(self, *names: str) -> "_Settings":
        """The object under a name, or under an older name for it."""
        values = {k: v for name in names for k, v in self.take(name, dict, {}).items()}
        return _Settings(values, self._file, f"{self._path}{names[0]}.")

    def refuse_the_rest(self, *harmless: str) -> None:
        for name, value in self.values.items():
            if name not in harmless and value is not None:
                raise self.wrong(name, value, _UNSUPPORTED)

    def wrong(self, name: str, value: object, expected: str) -> ModelLoadError:
        return ModelLoadError(
            f"In {self._file}, {self._path}{name} is {value!r}, but must be {expected}."
        )


def apply_to_embedder(pooling: "Pooling", config: ModelConfig, method: str | None) -> "Pooling":
    """`method` replaces the saved pooling mode."""
    files = config.files
    if (folders := _read_modules(files, [_MODULES, _MODULES[:2]])) is None:
        return pooling
    files.require(name := str(PurePosixPath(folders["Pooling"], "config.json")))
    pooler = _Settings.read(files, name)
    if "Normalize" in folders:
        _check_normalize(files, str(PurePosixPath(folders["Normalize"], "config.json")))
    model = _Settings.read(files, _MODEL_FILE)
    return replace(
        _with_input_settings(pooling, files, model),
        method=method or _read_method(pooler),
        pools_prompt=pooler.take("include_prompt", bool, True),
        use_activation="Normalize" in folders,
        size=min(model.length("truncate_dim", 1) or pooling.size, pooling.size),
        similarity=model.choice("similarity_fn_name", *_SIMILARITIES),
    )


def apply_to_cross_encoder(pooling: "Pooling", config: ModelConfig) -> "Pooling":
    files = config.files
    _read_modules(files, [_MODULES[:1]])
    model = _Settings.read(files, _MODEL_FILE)
    function = str(
        model.take("activation_fn", str)
        or config.section("sentence_transformers").get("activation_fn")
        or config.get("sbert_ce_default_activation_function", "Sigmoid")
    )
    if function.rpartition(".")[2] not in ("Sigmoid", "Identity"):
        raise config.bad_field("activation_fn", function, "torch's Sigmoid or Identity")
    pooling = _with_input_settings(pooling, files, model)
    return replace(pooling, use_activation=function.endswith("Sigmoid"))


def _read_modules(files: ModelFiles, allowed: list[list[str]]) -> dict[str, str] | None:
    """Each module's folder, by the name of its class."""
    if (text := files.read_text("modules.json")) is None:
        return None
    try:
        modules = [(str(module["type"]), str(module["path"])) for module in json.loads(text)]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ModelLoadError(
            f"{files.model}'s modules.json must list modules, each with a type and a path. "
            "Restore it."
        ) from None
    kinds = [
        kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
        for kind, _ in modules
    ]
    if kinds not in allowed:
        raise ModelLoadError(
            f"{files.model}'s modules.json has {', '.join(kinds)}, but only "
            f"{', '.join(allowed[0])} can be run. Choose a model with no other modules."
        )
    if PurePosixPath(folder := modules[0][1]).parts:
        raise ModelLoadError(
            f"{files.model}'s modules.json puts the Transformer in {folder!r}, and not at the top. "
            "Save the model again with a current sentence-transformers."
        )
    return {kind: path for kind, (_, path) in zip(kinds, modules, strict=True)}


def _read_method(pooler: _Settings) -> str:
    prefix = "pooling_mode_"
    flags = [key.removeprefix(prefix) for key, on in pooler.values.items() if prefix in key and on]
    stated = pooler.values.get("pooling_mode") or flags or "mean"
    modes = [str(mode) for mode in (stated if isinstance(stated, list) else [stated])]
    if len(modes) != 1 or modes[0] not in _MODES:
        expected = "one of cls, mean, max and lasttoken, unless pooler_config has a pooling_type"
        raise pooler.wrong("pooling_mode", modes, expected)
    return _MODES[modes[0]]


def _check_normalize(files: ModelFiles, name: str) -> None:
    if files.probe(name):  # only recent versions write one
        settings = _Settings.read(files, name)
        for key in ("module_input_name", "module_output_name"):
            settings.choice(key, "sentence_embedding")


def _with_input_settings(pooling: "Pooling", files: ModelFiles, model: _Settings) -> "Pooling":
    """How a text becomes tokens: its prompt, its chat template, its case and its length."""
    model_type, task, network_output, module_output = _EXPECTED[pooling.task]
    model.choice("model_type", model_type)
    saved = model.section("prompts")
    prompts = {name: saved.take(name, str, "") for name in list(saved.values)}

    module = _read_transformer_module(files)
    module.choice("transformer_task", task)
    module.choice("module_output_name", module_output)
    lower_case = module.take("do_lower_case", bool, False)
    modalities = module.section("modality_config")
    uses_template = "message" in modalities.values
    if uses_template and (pooling.task == "score" or lower_case):
        raise modalities.wrong("message", modalities.values["message"], _UNSUPPORTED)
    if modalities.values and not uses_template and "text" not in modalities.values:
        raise module.wrong("modality_config", modalities.values, "an object with text or message")
    modality = modalities.section("message" if uses_template else "text")
    modality.choice("method", "forward")
    modality.choice("method_output_name", network_output, [network_output])
    message_format = modality.choice("format", "auto", "flat", "structured")

    processing = module.section("processing_kwargs")
    template, text, common = map(processing.section, ("chat_template", "text", "common"))
    tokenizer = module.section("processor_kwargs", "tokenizer_args")
    tokenizer_file = _Settings.read(files, "tokenizer_config.json")
    lengths = [  # the first that is stated counts
        template.length("max_length") if uses_template else None,
        common.length("max_length"),
        text.length("max_length"),
        tokenizer.length("model_max_length"),
        module.length("max_seq_length"),
        tokenizer_file.length("model_max_length"),
        pooling.default_context_length,
    ]
    side = tokenizer_file.choice("truncation_side", "right", "left")
    template.choice("restore_suffix", True)
    for section in (text, common):
        section.choice("add_special_tokens", True)
    for section in (text, common, tokenizer):
        section.refuse_the_rest(*_BATCHING, "trust_remote_code")
    module.section("model_kwargs", "model_args").refuse_the_rest(*_LOADING)
    module.section("config_kwargs", "config_args").refuse_the_rest(*_LOADING)
    module.refuse_the_rest("unpad_inputs", "backend", *_PER_TASK)
    return replace(
        pooling,
        prompts=prompts,
        default_prompt_name=model.choice("default_prompt_name", None, *prompts),
        message_format=message_format if uses_template else None,
        template_options={k: v for k, v in template.values.items() if k not in _BATCHING},
        lower_case=lower_case,
        truncation_side=side,
        default_context_length=min(next(filter(None, lengths)), pooling.default_context_length),
    )


def _read_transformer_module(files: ModelFiles) -> _Settings:
    """Early versions named the file for the encoder's family."""
    name = "sentence_bert_config.json"
    if files.find(name) is None:
        older = (f"sentence_{family}_config.json" for family in ("roberta", "xlm-roberta"))
        name = next(filter(files.probe, older), name)
    return _Settings.read(files, name)
