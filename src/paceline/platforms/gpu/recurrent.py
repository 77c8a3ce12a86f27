"""The ops of recurrent layers on a GPU. No launch depends on a context's length.

The host knows only bounds on a step's tokens and sequences. So kernels for short and for long
sequences are both launched, with a `limit` on the count by which each picks its own from the plan.
"""

from typing import NamedTuple

import torch
import triton

from paceline.ops.recurrent import delta_rule, kimi_delta, mamba2, plan_states, short_conv
from paceline.platforms.gpu import scan_tiles
from paceline.platforms.gpu.kernels import scan_chunks as chunked
from paceline.platforms.gpu.kernels import states as planning
from paceline.platforms.gpu.kernels.scan_tokens import (
    Heads,
    finish_scan,
    prepare_tokens,
    scan_prepared,
    scan_tokens,
)
from paceline.platforms.gpu.kernels.short_conv import convolve_starts, convolve_step
from paceline.platforms.gpu.kernels.states import Inputs
from paceline.platforms.gpu.launcher import Launcher
from paceline.platforms.gpu.model import GpuModelOps

_SHORT = 16  # a sequence of so many tokens is done sooner token by token than as a chunk
_SMALL_DRAFT_STEP = 128  # tokens
_WIDEST_CHUNKED_KEY = 256


class _Layer(NamedTuple):
    """The tensors of `delta_rule`, `kimi_delta` and `mamba2`."""

    out: torch.Tensor
    x: torch.Tensor
    conv: torch.Tensor
    rates: torch.Tensor
    gain: torch.Tensor
    recent: torch.Tensor
    states: torch.Tensor
    plan: torch.Tensor


@plan_states.on(GpuModelOps)
def _(ops: GpuModelOps, plan: torch.Tensor, *tables: torch.Tensor, tail: int) -> torch.Tensor:
    grid = (-(-len(plan) // 128),)
    ops._launcher.run(planning.plan_states, grid, plan, *tables, len(plan), tail, 128)
    return plan


@short_conv.on(GpuModelOps)
def _(ops: GpuModelOps, *tensors: torch.Tensor, tail: int, has_prefills: bool) -> torch.Tensor:
    out, x, conv, recent, plan = tensors
    inputs, limit = _layout(x, conv, recent, are_products=True), len(x)
    blocks = -(-inputs.channels // 128)
    if _may_have_long_ones(len(x), len(plan), tail, has_prefills):
        grid, limit = (-(-len(x) // 16), blocks), inputs.conv_width - 1
        ops._launcher.chain(convolve_step, grid, out, x, conv, len(x), inputs, 16, 128)
    ops._launcher.chain(convolve_starts, (len(plan), blocks), *tensors, limit, inputs, 4, 128)
    return out


@delta_rule.on(GpuModelOps)
def _(
    ops: GpuModelOps,
    *tensors: torch.Tensor,
    key_heads: int,
    eps: float,
    tail: int,
    has_prefills: bool,
    gate_is_sigmoid: bool = False,
) -> torch.Tensor:
    layer = _Layer(*tensors)
    shape = _heads(layer.states, key_heads, is_delta=True)._replace(gate_is_sigmoid=gate_is_sigmoid)
    return _scan(ops._launcher, layer, shape, eps, (0.0, 0.0), tail, has_prefills)


@kimi_delta.on(GpuModelOps)
def _(
    ops: GpuModelOps,
    *tensors: torch.Tensor,
    bound: float | None,
    eps: float,
    tail: int,
    has_prefills: bool,
) -> torch.Tensor:
    layer = _Layer(*tensors)
    shape = _heads(layer.states, layer.states.shape[1], is_delta=True)
    shape = shape._replace(gate_is_sigmoid=True, decays_by_key=True, bound=bound)
    return _scan(ops._launcher, layer, shape, eps, (0.0, 0.0), tail, has_prefills)


@mamba2.on(GpuModelOps)
def _(
    ops: GpuModelOps,
    *tensors: torch.Tensor,
    groups: int,
    step_limits: tuple[float, float],
    eps: float | None,
    tail: int,
    has_prefills: bool,
) -> torch.Tensor:
    layer = _Layer(*tensors)
    shape, limits = _heads(layer.states, groups, is_delta=False), tuple(map(float, step_limits))
    return _scan(ops._launcher, layer, shape, eps, limits, tail, has_prefills)


def _layout(
    x: torch.Tensor, conv: torch.Tensor, recent: torch.Tensor, are_products: bool
) -> Inputs:
    _, slots, columns = recent.shape
    return Inputs(x.shape[1], slots, columns, conv.shape[1], len(conv) - 1, are_products)


def _heads(states: torch.Tensor, groups: int, is_delta: bool) -> Heads:
    _, heads, key_dim, value_dim = states.shape
    keys, inner = groups * key_dim, heads * value_dim
    starts = (0, keys, 2 * keys) if is_delta else (inner + keys, inner, 0)
    # On Hopper, ptxas 12.8 miscompiles the delta rule's `solve_chunks` for fewer than 64 columns.
    key_tile = max(int(triton.next_power_of_2(key_dim)), 64 if is_delta else 16)
    return Heads(is_delta, heads, heads // groups, key_dim, key_tile, value_dim, *starts)


def _may_have_long_ones(num_tokens: int, num_seqs: int, tail: int, has_prefills: bool) -> bool:
    """Whether kernels for long sequences are worth their launches.

    A small step that could be all drafts is taken to be. If it is not, it loses little time.
    """
    return has_prefills and num_tokens > max(_SHORT, min(num_seqs * tail, _SMALL_DRAFT_STEP))


def _scan(
    launcher: Launcher,
    layer: _Layer,
    shape: Heads,
    eps: float | None,
    step_limits: tuple[float, ...],
    tail: int,
    has_prefills: bool,
) -> torch.Tensor:
    out, x, conv, rates, _, recent, states, plan = layer
    inputs, chip = _layout(x, conv, recent, are_products=False), launcher.chip
    # Chunks round their operands to 16 bits, in a way that depends on where they start.
    has_chunks = (
        _may_have_long_ones(len(x), len(plan), tail, has_prefills)
        and x.itemsize == 2
        and not chip.deterministic
        and tail <= chunked.CHUNK.value
        and shape.key_tile <= _WIDEST_CHUNKED_KEY
    )
    limit = max(_SHORT, tail) if has_chunks else len(x)
    # Results before their norm need more range than float16 has.
    y = torch.empty_like(out, dtype=torch.float32) if out.dtype == torch.float16 else out
    is_decoding = not has_chunks and len(x) <= len(plan) * tail  # with drafts or without
    if is_decoding and (tile := scan_tiles.for_prepared(chip, len(x), shape)):
        _scan_prepared(launcher, y, layer, inputs, shape, step_limits, tail, tile)
    else:
        tile = scan_tiles.for_tokens(chip, len(plan), shape)
        launcher.chain(
            scan_tokens,
            (len(plan) * shape.heads * -(-shape.value_dim // tile.size),),
            *(y, x, conv, rates, recent, states, plan),
            *(limit, *step_limits, inputs, shape, tile.size),
            **tile.settings,
        )
    if has_chunks:
        _scan_in_chunks(launcher, y, layer, inputs, shape, step_limits, tail, limit)
    _finish(launcher, y, layer, inputs, shape, eps)
    return out


def _scan_prepared(
    launcher: Launcher,
    y: torch.Tensor,
    layer: _Layer,
    inputs: Inputs,
    shape: Heads,
    step_limits: tuple[float, ...],
    tail: int,
    tile: scan_tiles.ScanTile,
) -> None:
    _, x, conv, rates, _, recent, states, plan = layer
    prepared = states.new_empty((len(x) + len(plan) * tail, inputs.channels + 2 * shape.heads))
    runs = max(512 // shape.key_tile, 1)
    launcher.chain(
        prepare_tokens,
        (-(-inputs.channels // (runs * shape.key_dim)) + 1, len(plan)),
        *(prepared, x, conv, rates, recent, plan, tail, *step_limits, inputs, shape, runs),
        num_stages=1,
    )
    launcher.chain(
        scan_prepared,
        (len(plan) * shape.heads * -(-shape.value_dim // tile.size),),
        *(y, prepared, rates, states, plan, tail, inputs, shape, tile.size),
        **tile.settings,
    )


def _scan_in_chunks(
    launcher: Launcher,
    y: torch.Tensor,
    layer: _Layer,
    inputs: Inputs,
    shape: Heads,
    step_limits: tuple[float, ...],
    tail: int,
    limit: int,
) -> None:
    """For the sequences with more than `limit` tokens. See kernels/scan_chunks.py."""
    _, x, conv, rates, _, recent, states, plan = layer
    chip, size = launcher.chip, chunked.CHUNK.value
    most_seqs = max(min(len(plan), len(x) // (limit + 1)), 1)
    num_rows = len(x) + most_seqs * tail
    most_chunks = num_rows // size + most_seqs
    usual_chunks = min(most_chunks, num_rows // size + 4)
    chunks = plan.new_empty((most_chunks, chunked.ITEM_WIDTH.value))
    firsts, sizes = plan.new_empty(most_seqs), plan.new_empty(2)
    launcher.chain(chunked.list_chunks, (len(plan) + 1,), plan, chunks, firsts, sizes, limit, tail)

    mixed, tile = x.new_empty((num_rows, inputs.channels)), scan_tiles.for_convolving(chip, shape)
    launcher.chain(
        chunked.convolve_chunks,
        (-(-inputs.channels // shape.key_dim), usual_chunks),
        *(mixed, x, conv, recent, plan, chunks, sizes, inputs, shape, tile.size),
        **tile.settings,
    )
    num_factors = shape.key_tile if shape.decays_by_key else chunked.FACTORS.value * size
    solved = (
        x.new_empty((num_rows, shape.heads, size)),
        x.new_empty((num_rows, shape.heads, shape.key_tile)) if shape.is_delta else None,
        states.new_empty((most_chunks, shape.heads, num_factors)),
    )
    tile = scan_tiles.for_solving(chip, shape)
    solve, limits = chunked.solve_chunks, step_limits
    if shape.decays_by_key:
        solve, limits = chunked.solve_chunks_by_key, ()
    launcher.chain(
        solve,
        (shape.heads, usual_chunks),
        *(*solved, mixed, x, rates, recent, plan, chunks, sizes, *limits, inputs, shape),
        **tile.settings,
    )
    tile = scan_tiles.for_chunks(chip, shape)
    programs = shape.heads * -(-shape.value_dim // tile.size)
    launcher.chain(
        chunked.scan_chunks,
        (programs, min(most_seqs, -(-4 * chip.num_processors // programs))),
        *(y, *solved, mixed, rates, states, plan, chunks, firsts, sizes),
        *(inputs, shape, tile.size, tile.stages),
        **tile.settings,
    )


def _finish(
    launcher: Launcher,
    y: torch.Tensor,
    layer: _Layer,
    inputs: Inputs,
    shape: Heads,
    eps: float | None,
) -> None:
    width = shape.value_dim * (1 if shape.is_delta or eps is None else shape.members)
    padded, num_rows, block = int(triton.next_power_of_2(width)), y.numel() // width, 512
    rows = max(2048 // padded, 1)
    launcher.chain(
        finish_scan,
        (-(-num_rows // rows) + len(layer.plan) * -(-inputs.columns // block),),
        *(layer.out, y, layer.x, None if eps is None else layer.gain, layer.recent, layer.plan),
        *(num_rows, float(eps or 0), inputs, shape, width, rows, block),
        num_warps=4 if padded <= 2048 else 8 if padded <= 4096 else 16,
        num_stages=1,
    )
