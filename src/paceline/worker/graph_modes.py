"""Settles the graph mode and sizes, from what was asked and what the platform can record."""

import logging
from dataclasses import replace
from typing import NamedTuple

from paceline.config.graphs import CUDAGraphMode as Mode
from paceline.config.graphs import GraphOptions
from paceline.exceptions import ConfigError
from paceline.platforms.base import AttentionBackend, GraphSizes, GraphSupport, Platform
from paceline.worker.memory import Limits

logger = logging.getLogger(__name__)

_WHOLE_DECODE = Mode.FULL, Mode.FULL_DECODE_ONLY, Mode.FULL_AND_PIECEWISE


class Steps(NamedTuple):
    """What an engine's steps are like."""

    why_unrecordable: str | None = None
    speculates: bool = False


def resolve_graphs(
    options: GraphOptions,
    platform: Platform,
    backend: AttentionBackend,
    limits: Limits,
    steps: Steps,
) -> tuple[Mode, GraphSizes]:
    sizes = _sizes(options, platform.graph_sizes, limits)
    has_graphs = platform.graph_sizes != GraphSizes()
    if options.mode is Mode.FULL and has_graphs and backend.graph_support is GraphSupport.NEVER:
        raise ConfigError(
            f"cudagraph_mode FULL needs attention inside graphs, which attention_backend "
            f"{backend.name} never allows. Choose PIECEWISE or NONE, or another backend."
        )
    mode = options.mode or (Mode.FULL if platform.graph_sizes.mixed else Mode.FULL_DECODE_ONLY)
    while (lower := _downgrade(mode, options, platform, backend, sizes, steps)) is not None:
        log = logger.warning if options.mode else logger.info
        if options.mode or has_graphs:
            log("cudagraph_mode %s becomes %s: %s.", mode.name, lower[0].name, lower[1])
        mode = lower[0]
    if mode is Mode.NONE:
        return mode, GraphSizes()
    if mode is Mode.FULL_DECODE_ONLY:
        return mode, replace(sizes, mixed=())
    return mode, replace(
        sizes, decode_in_pieces=mode is Mode.PIECEWISE, mixed_in_pieces=mode is not Mode.FULL
    )


def _downgrade(
    mode: Mode,
    options: GraphOptions,
    platform: Platform,
    backend: AttentionBackend,
    sizes: GraphSizes,
    steps: Steps,
) -> tuple[Mode, str] | None:
    """The next mode down and the reason, by the first rule that applies."""
    if mode is Mode.NONE:
        return None
    if platform.graph_sizes == GraphSizes():
        return Mode.NONE, f"platform {platform.name!r} has no graphs"
    if not sizes.decode and not sizes.mixed:
        return Mode.NONE, "no capture size is left"
    if steps.why_unrecordable:
        return Mode.NONE, steps.why_unrecordable

    support, splits = backend.graph_support, options.splits_attention
    has_pieces = splits and platform.has_piecewise_graphs
    level = f"the graph support of attention_backend {backend.name} is {support.name}"
    if mode in _WHOLE_DECODE and support is GraphSupport.NEVER:
        return Mode.PIECEWISE if has_pieces else Mode.NONE, level
    if mode is Mode.FULL and support < GraphSupport.ALWAYS:
        return Mode.FULL_AND_PIECEWISE if has_pieces else Mode.FULL_DECODE_ONLY, level
    if mode in _WHOLE_DECODE and steps.speculates and support < GraphSupport.UNIFORM_BATCH:
        reason = f"speculation gives a sequence several tokens a step, and {level}"
        return Mode.PIECEWISE if has_pieces else Mode.NONE, reason
    if mode in (Mode.PIECEWISE, Mode.FULL_AND_PIECEWISE) and not has_pieces:
        reason = f"platform {platform.name!r} cannot record pieces"
        lower = Mode.NONE if mode is Mode.PIECEWISE else Mode.FULL_DECODE_ONLY
        return lower, reason if splits else "splitting_ops is empty, so there are no pieces"
    return None


def _sizes(options: GraphOptions, defaults: GraphSizes, limits: Limits) -> GraphSizes:
    decode, mixed = defaults.decode, defaults.mixed or defaults.decode
    if options.sizes is not None:
        decode = mixed = options.sizes
    if options.max_size is not None:
        top = options.max_size
        decode, mixed = (_up_to(top, sizes, options.sizes is None) for sizes in (decode, mixed))
    if options.sizes is not None or options.max_size is not None:
        decode = _up_to(limits.max_num_batched_tokens, decode, True)
        mixed = _up_to(limits.max_num_batched_tokens, mixed, True)
    return replace(defaults, decode=decode, mixed=mixed)


def _up_to(top: int, sizes: tuple[int, ...], keeps_top: bool) -> tuple[int, ...]:
    """With `keeps_top`, `top` itself takes the place of the sizes above it."""
    return tuple(sorted({min(size, top) for size in sizes if keeps_top or size <= top} - {0}))
