"""The start-up check that a transformers network gives its own results when paceline drives it.

paceline packs pieces of several sequences into one row, and replaces attention. A network that
counts positions itself, mixes tokens outside attention, or adapts to a step's longest sequence
would then be wrong with no error. So a few such steps are compared with plain forward passes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from paceline.platforms.tensors import AttentionSpec

# Runs one step: (token ids [T], positions [T], the attention function) -> logits [T, vocabulary].
Step = Callable[[torch.Tensor, torch.Tensor, Callable[..., torch.Tensor]], torch.Tensor]

_LENGTH = 12
_WINDOW = 3  # stands in for sliding windows, which are far longer than these sequences
# The error allowed, as a share of the logits' spread. Rounding alone stays well below it.
TOLERANCES = {torch.float32: 0.002, torch.float16: 0.04, torch.bfloat16: 0.2}


@torch.no_grad()
def measure_error(
    network: Any, step: Step, specs: Sequence[AttentionSpec], vocab_size: int, max_len: int
) -> float:
    """How far the steps' logits are from those of plain passes, as a share of their spread."""
    length, device = min(_LENGTH, max_len), network.device
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(vocab_size, (3, length), generator=generator).to(device)
    shrinks = any(spec.window is not None and spec.window < max_len for spec in specs)
    with _as_plain_network(network, shrinks):
        plain = [network(ids[None], use_cache=False).logits[0] for ids in tokens[:2]]

    # Each step is a list of (sequence, position). Sequences 0 and 1 are prefilled in two chunks,
    # interleaved. Sequence 2 is a neighbour at the end of the context, and is not compared.
    cut = length // 4
    steps = [
        [(sequence, position) for sequence in (0, 1) for position in range(cut + 1)],
        [(2, max_len - 1)]
        + [(sequence, position) for position in range(cut + 1, length) for sequence in (1, 0)],
    ]
    attention = _PlainAttention(specs, shrinks)
    errors = []
    for step_tokens in steps:
        sequences, positions = torch.tensor(step_tokens).to(device).T
        attend = attention.for_step(sequences, positions)
        logits = step(tokens[sequences, positions % length], positions, attend)
        for (sequence, position), ours in zip(step_tokens, logits, strict=True):
            if sequence < 2:
                errors.append(_error(ours, plain[sequence][position, : len(ours)]))
    # The median, because a near-tie between two experts can change a few tokens a lot.
    return float(torch.stack(errors).median())


def _error(ours: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    """Less the rounding of the logits themselves, which is coarse if they all lie far from zero."""
    exact = plain.float()
    rounding = torch.finfo(plain.dtype).eps * exact.mean().abs()
    return ((ours - exact).std() - rounding).clamp(min=0) / exact.std().clamp(min=1e-12)


class _PlainAttention:
    """Does in PyTorch what the paged cache and its kernel do for each layer's `AttentionSpec`."""

    def __init__(self, specs: Sequence[AttentionSpec], shrinks_windows: bool) -> None:
        self._specs, self._shrinks_windows = specs, shrinks_windows
        self._past: list[list[torch.Tensor]] = [[] for _ in specs]  # keys and values, by step
        self._places: list[torch.Tensor] = []  # sequences and positions [2, T], by step

    def for_step(
        self, sequences: torch.Tensor, positions: torch.Tensor
    ) -> Callable[..., torch.Tensor]:
        self._places.append(torch.stack([sequences, positions]))
        all_sequences, all_positions = torch.cat(self._places, dim=1)
        distances = positions[:, None] - all_positions  # [T, all tokens so far]
        earlier = (sequences[:, None] == all_sequences) & (distances >= 0)
        layers = zip(self._specs, self._past, strict=True)

        def attend(
            module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any
        ) -> torch.Tensor:
            spec, past = next(layers)
            past.append(torch.stack([k, v]).repeat_interleave(q.shape[1] // k.shape[1], dim=2))
            keys, values = torch.cat(past, dim=3)
            scores = q @ keys.mT * spec.scale
            if spec.softcap:
                scores = (scores / spec.softcap).tanh() * spec.softcap
            visible = earlier
            if spec.window is not None and self._shrinks_windows:
                visible = earlier & (distances < _WINDOW)
            weights = scores.float().masked_fill(~visible, -torch.inf).softmax(-1).to(q.dtype)
            return torch.matmul(weights, values).transpose(1, 2).contiguous()

        return attend


@contextmanager
def _as_plain_network(network: Any, shrinks_windows: bool) -> Iterator[None]:
    """With transformers' own attention and masks."""
    configs = {id(m.config): m.config for m in network.modules() if hasattr(m, "config")}
    changes = [(config, "_attn_implementation", "eager") for config in configs.values()]
    if shrinks_windows:
        sliding = [config for config in configs.values() if vars(config).get("sliding_window")]
        changes += [(config, "sliding_window", _WINDOW) for config in sliding]  # type: ignore[misc]
    with ExitStack() as undo:
        for config, name, _ in changes:  # first, since setting a config sets those inside it
            undo.callback(setattr, config, name, getattr(config, name))
        for change in changes:
            setattr(*change)
        yield
