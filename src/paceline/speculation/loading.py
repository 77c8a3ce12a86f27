"""Finds the proposer for `speculative_config`, and refuses one that does not fit the target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from paceline.config import ModelConfig
from paceline.config.drafter import ASSISTANTS, Speculation
from paceline.exceptions import ConfigError
from paceline.models import FoundModel, find_model
from paceline.models.decoder import Decoder
from paceline.models.drafters import dflash, eagle
from paceline.models.drafters.assistant import Assistant
from paceline.models.drafters.base import ChainHead, Head
from paceline.models.drafters.mtp import MtpHead, declare_head
from paceline.models.interface import Model
from paceline.models.layers.sparse import EntryCache
from paceline.models.loading.checkpoint import Checkpoint, open_checkpoint
from paceline.models.loading.formats import WeightFormat, choose_format
from paceline.models.loading.loader import Loader
from paceline.models.streams import StreamsDecoder
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import AttentionSpec, Tensor
from paceline.speculation.assistant import AssistantProposer
from paceline.speculation.block import BlockProposer
from paceline.speculation.draft_model import DraftModelProposer
from paceline.speculation.eagle import EagleProposer
from paceline.speculation.ngram import NgramProposer
from paceline.speculation.proposer import Context, Proposer
from paceline.speculation.suffix import SuffixProposer


class Target(NamedTuple):
    ops: Ops
    model: Model
    dtype: str
    max_len: int
    max_step_tokens: int  # as scheduled
    max_padded_tokens: int
    checkpoint: Checkpoint


@dataclass(frozen=True)
class Drafter:
    """A proposer's weights, on the device."""

    make_proposer: Callable[[Context], Proposer]
    attention_specs: Sequence[AttentionSpec] = ()


DrafterLoader: TypeAlias = Callable[[Target], Drafter]


def find_drafter(
    speculation: Speculation, target: ModelConfig, found: FoundModel[Any]
) -> DrafterLoader:
    """Reads no weights. `found` is the target's."""
    args, config = speculation.args, speculation.config
    if speculation.method == "mtp":
        return _find_mtp(speculation, target, found)
    if speculation.suffix is not None:
        settings = speculation.suffix.depth, speculation.max_length
        return lambda _: Drafter(lambda context: SuffixProposer(context, *settings))
    if args is None or config is None:
        return lambda _: Drafter(partial(NgramProposer, speculation=speculation))
    if (size := config.size("vocab_size", target.vocab_size)) != target.vocab_size:
        raise ConfigError(
            f"The drafter {args.model} has a vocabulary of {size} tokens, but "
            f"{target.files.model} has {target.vocab_size}. Use a drafter with the same one."
        )
    if speculation.method == "draft_model":
        return _find_draft_model(speculation)
    if found.network is None:
        raise ConfigError(
            f"{target.files.model} runs through transformers, whose states a head for "
            f"{speculation.method} cannot read. Use the method ngram or draft_model."
        )
    if isinstance(found.network, StreamsDecoder):
        raise ConfigError(
            f"{target.files.model} has several residual streams, which a head for "
            f"{speculation.method} cannot read. Use the method mtp, ngram, suffix or draft_model."
        )
    if config.get("quantization_config"):
        raise ConfigError(
            f"{args.model} is a quantized head, which is not supported. Use its original "
            "weights, and set speculative_config.quantization to shrink them as they load."
        )
    if speculation.blocks is not None:
        dflash.check_fit(config, speculation.blocks, target)
        return partial(_load_block_head, speculation, choose_format(config, args), target)
    eagle.check_fit(speculation.method, config, target)
    return partial(_load_eagle, speculation, choose_format(config, args), target)


def _find_draft_model(speculation: Speculation) -> DrafterLoader:
    args, config = speculation.args, speculation.config
    assert args is not None and config is not None
    found = find_model(config, args)
    if found.network is not None and found.network.state_specs:
        raise ConfigError(
            f"The draft model {args.model} has recurrent layers, whose state cannot go back as far "
            "as a drafter must. Use a draft model with attention only, or the method ngram."
        )
    if found.network is not None and found.network.find(EntryCache):
        raise ConfigError(
            f"The draft model {args.model} has sparse attention, which only a target can have. "
            "Use a draft model with dense attention, or the method ngram."
        )

    def load(target: Target) -> Drafter:
        max_len = min(target.max_len, speculation.max_context)
        model = found.load(target.ops, open_checkpoint(config, args), target.dtype, max_len)
        settings = model, speculation.shares_noise, target.max_step_tokens
        return Drafter(
            lambda context: DraftModelProposer(context, *settings), model.attention_specs
        )

    return load


def _find_mtp(
    speculation: Speculation, target: ModelConfig, found: FoundModel[Any]
) -> DrafterLoader:
    model, args, config = found.network, speculation.args, speculation.config
    if args is not None and config is not None:
        if config.model_type not in ASSISTANTS or not isinstance(model, Decoder):
            raise ConfigError(
                "With the method mtp, the key model names the assistant of a Gemma 4 that runs "
                f"natively. Leave it out to use a head inside {target.files.model}."
            )
        head = Assistant(config, target, model)
        return partial(_load_assistant, speculation, head, choose_format(config, args))
    if not isinstance(model, Decoder) or model.declare_mtp is None:
        raise ConfigError(
            f"{target.files.model} has no MTP head that can run here. Those of Qwen, "
            "GLM, DeepSeek, Ling and Nemotron 3 can. Use another method of speculation."
        )
    return partial(
        _load_mtp, speculation, declare_head(model, model.declare_mtp()), found.weight_format
    )


def _load_assistant(
    speculation: Speculation, head: Assistant, weight_format: WeightFormat, target: Target
) -> Drafter:
    assert speculation.args is not None and speculation.config is not None
    checkpoint = open_checkpoint(speculation.config, speculation.args)
    head.load(Loader(target.ops, checkpoint, weight_format, target.max_len))
    settings = head, speculation.shares_noise, head.new_inbox(target.max_padded_tokens)
    return Drafter(lambda context: AssistantProposer(context, *settings))


def _load_mtp(
    speculation: Speculation, head: MtpHead, weight_format: WeightFormat, target: Target
) -> Drafter:
    head.load(Loader(target.ops, target.checkpoint, weight_format, target.max_len))
    return _chain(speculation, head, head.new_inbox(target.max_padded_tokens))


def _load_eagle(
    speculation: Speculation,
    weight_format: WeightFormat,
    target_config: ModelConfig,
    target: Target,
) -> Drafter:
    args, config, ops, model = speculation.args, speculation.config, target.ops, target.model
    assert args is not None and config is not None and isinstance(model, Decoder)
    checkpoint = open_checkpoint(config, args)
    kind = eagle.Eagle3 if speculation.method == "eagle3" else eagle.Eagle
    head = kind(config, target_config, model, checkpoint)
    head.load(Loader(ops, checkpoint, weight_format, target.max_len))
    return _chain(speculation, head, _tap(head, model, target))


def _load_block_head(
    speculation: Speculation,
    weight_format: WeightFormat,
    target_config: ModelConfig,
    target: Target,
) -> Drafter:
    args, config, model = speculation.args, speculation.config, target.model
    blocks = speculation.blocks
    assert args and config and blocks and isinstance(model, Decoder)
    checkpoint = open_checkpoint(config, args)
    head = dflash.BlockHead(config, blocks, target_config, model, checkpoint)
    head.load(Loader(target.ops, checkpoint, weight_format, target.max_len))
    settings = head, speculation.shares_noise, _tap(head, model, target)
    return Drafter(lambda context: BlockProposer(context, *settings), head.attention_specs)


def _tap(head: Head, model: Decoder, target: Target) -> Tensor:
    """Makes the head's input buffer, and has the target copy its tapped states into it."""
    ops, inbox = target.ops, head.new_inbox(target.max_padded_tokens)
    for number in set(head.tapped_layers):
        places = [index for index, other in enumerate(head.tapped_layers) if other == number]
        model.taps[number] = partial(_post, ops, inbox, [head.target_width * i for i in places])
    return inbox


def _chain(speculation: Speculation, head: ChainHead, inbox: Tensor) -> Drafter:
    settings = head, speculation.shares_noise, inbox
    return Drafter(lambda context: EagleProposer(context, *settings), head.attention_specs)


def _post(ops: Ops, inbox: Tensor, starts: list[int], stream: Tensor) -> None:
    for start in starts:
        ops.copy_columns(inbox, stream, start)
