"""`Pooling`: whether a model gives a vector or a score in place of text, and how."""

import json
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Literal

from paceline.config.args import EngineArgs
from paceline.config.files import ModelFiles
from paceline.config.model import ModelConfig
from paceline.exceptions import ConfigError, ModelLoadError

ENCODERS = ("bert", "roberta", "xlm-roberta")

_MODULES = ["Transformer", "Pooling", "Normalize"]
# As sentence-transformers names them: in `pooling_mode`, or in an older `pooling_mode_*` flag.
_MODES = {"cls": "CLS", "mean": "MEAN", "max": "MAX", "lasttoken": "LAST"}
_MODES |= {"cls_token": "CLS", "mean_tokens": "MEAN", "max_tokens": "MAX"}


@dataclass(frozen=True, kw_only=True)
class Pooling:
    is_encoder: bool
    task: Literal["embed", "score"] = "embed"  # "score" is a cross-encoder's
    method: str  # one of `pooler.METHODS`
    use_activation: bool = True  # unit length for an embedding, a sigmoid for a score
    lower_case: bool = False
    context_length: int
    default_context_length: int
    size: int  # of an embedding
    shorter_sizes: range | tuple[int, ...] = ()  # that it was trained to be cut to

    @property
    def needs_whole_prompts(self) -> bool:
        """Whether all of a prompt must be computed in one step, with nothing from a cache."""
        return self.is_encoder or self.method != "LAST"


def first_position(config: ModelConfig) -> int:
    """RoBERTa counts positions from just after its padding id."""
    return config.size("pad_token_id", 1, least=0) + 1 if "roberta" in config.model_type else 0


def read_pooling(args: EngineArgs, config: ModelConfig) -> Pooling | None:
    """None for a model that generates."""
    if not _pools(args, config):
        if args.pooler_config:
            raise ConfigError("pooler_config is for pooling models. Set runner to 'pooling' too.")
        return None
    if args.enable_lora:
        raise ConfigError("enable_lora is not supported for pooling models. Merge the adapter in.")
    is_encoder, offset = config.model_type in ENCODERS, first_position(config)
    size, overrides = config.size("hidden_size"), args.pooler_config or {}
    listed = tuple(config.integers("matryoshka_dimensions", []))
    pooling = Pooling(
        is_encoder=is_encoder,
        method="CLS" if is_encoder else "LAST",
        context_length=config.context_length - offset,
        default_context_length=config.default_context_length - offset,
        size=size,
        shorter_sizes=listed or range(1, size if config.get("is_matryoshka") else 1),
    )
    if _has_head(config) and args.convert != "embed":
        pooling = _as_cross_encoder(pooling, config)
        if overrides.get("pooling_type", "CLS") != "CLS":
            raise ConfigError("A cross-encoder's pooling_type is CLS. Leave it out.")
    elif args.convert == "classify":
        raise ConfigError(f"convert 'classify' needs a trained head, and {args.model} has none.")
    elif not _has_head(config):
        pooling = _with_modules(pooling, config.files, overrides.get("pooling_type"))
    return replace(
        pooling,
        method=overrides.get("pooling_type", pooling.method),
        use_activation=overrides.get("use_activation", pooling.use_activation),
    )


def _pools(args: EngineArgs, config: ModelConfig) -> bool:
    is_converted = args.convert in ("embed", "classify")
    cannot_generate = config.model_type in ENCODERS or _has_head(config)
    if args.runner == "generate":
        if is_converted or cannot_generate:
            cause = f"convert is {args.convert!r}" if is_converted else f"{args.model} only pools"
            raise ConfigError(f"runner is 'generate', but {cause}. Leave runner out.")
        return False
    if args.runner == "pooling" or is_converted or cannot_generate:
        return True
    is_bare = any(name.endswith("Model") and "LM" not in name for name in config.architectures)
    return config.files.find("modules.json") is not None or (is_bare and not config.get("auto_map"))


def _has_head(config: ModelConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures)


def _as_cross_encoder(pooling: Pooling, config: ModelConfig) -> Pooling:
    if not pooling.is_encoder:
        raise config.unsupported("Choose a cross-encoder that is a BERT, RoBERTa or XLM-RoBERTa.")
    labels = len(config.section("id2label").fields) or config.size("num_labels", 2)
    if labels != 1:
        raise config.unsupported(f"It classifies into {labels} labels. Choose one with one score.")
    function = (
        config.section("sentence_transformers").get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or config.files.read_json("config_sentence_transformers.json").get("activation_fn")
        or "Sigmoid"
    )
    if not str(function).endswith(("Sigmoid", "Identity")):
        raise config.bad_field("activation_fn", function, "torch's Sigmoid or Identity")
    return replace(pooling, task="score", use_activation=function.endswith("Sigmoid"))


def _with_modules(pooling: Pooling, files: ModelFiles, method: str | None) -> Pooling:
    if (modules := _read_modules(files)) is None:
        return pooling
    settings = files.read_json("sentence_bert_config.json")
    length = settings.get("max_seq_length") or pooling.default_context_length
    if type(length) is not int or length < 2:
        raise ModelLoadError(
            f"In {files.model}'s sentence_bert_config.json, max_seq_length is {length!r}, "
            "but must be an integer of at least 2."
        )
    return replace(
        pooling,
        method=method or _read_method(files, str(PurePosixPath(modules["Pooling"], "config.json"))),
        use_activation="Normalize" in modules,
        lower_case=bool(settings.get("do_lower_case")),
        default_context_length=min(length, pooling.default_context_length),
    )


def _read_modules(files: ModelFiles) -> dict[str, str] | None:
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
    if kinds not in (_MODULES, _MODULES[:2]):
        raise ModelLoadError(
            f"{files.model}'s modules.json has {', '.join(kinds)}, but only Transformer, Pooling "
            "and then Normalize are supported. Choose a model with no other modules."
        )
    return {kind: path for kind, (_, path) in zip(kinds, modules, strict=True)}


def _read_method(files: ModelFiles, name: str) -> str:
    files.require(name)
    settings, prefix = files.read_json(name), "pooling_mode_"
    flagged = [key.removeprefix(prefix) for key, on in settings.items() if prefix in key and on]
    stated = settings.get("pooling_mode") or flagged
    modes = [str(mode) for mode in (stated if isinstance(stated, list) else [stated])]
    if len(modes) != 1 or modes[0] not in _MODES:
        raise ModelLoadError(
            f"{files.model}'s {name} asks for the pooling modes {modes}, but only one of cls, "
            "mean, max and lasttoken is supported. Name one with pooler_config's pooling_type."
        )
    return _MODES[modes[0]]
