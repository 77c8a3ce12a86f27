"""What the drafters that read their target's hidden states have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch

from paceline.models.layers import Linear
from paceline.models.loading.shard import Cut
from paceline.models.network import Network
from paceline.platforms.tensors import Batch, LayerCache, Tensor


class Head(Network, ABC):
    tapped_layers: Sequence[int] = ()  # whose inputs it reads; if none, the target's final states
    width: int  # of its own states
    target_width: int

    @abstractmethod
    def fuse(self, states: Tensor) -> Tensor:
        """From the target's states, side by side, to one that this head could have made."""

    @abstractmethod
    def logits(self, state: Tensor) -> Tensor:
        """Over the target's vocabulary."""

    def new_states(self, count: int) -> Tensor:
        return self._zeros(count, self.width)

    def new_inbox(self, count: int) -> Tensor:
        """Room for the target's states."""
        return self._zeros(count, self.target_width * max(len(self.tapped_layers), 1))

    def _zeros(self, *shape: int) -> Tensor:
        return self._ops.pack_activations(torch.zeros(shape, device=self._ops.load_device))


class ChainHead(Head):
    """From a state and the token after it, it guesses the next state. It has a cache of its own."""

    @abstractmethod
    def attend(
        self, token_ids: Tensor, state: Tensor, batch: Batch, caches: Sequence[LayerCache]
    ) -> tuple[Tensor, Tensor]:
        """All that the cache needs: the pass up to the last attention. `state` may be changed."""

    @abstractmethod
    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """The next states, from any rows of what `attend` gave."""


def halves(single: Linear) -> tuple[Linear, Linear]:
    """The same modules with two inputs side by side, as one weight for each.

    So each input can have its own norm in front. The products add up to that of the joined input.
    """
    rows, width = single.cut.rows, single.inputs
    first, second = Cut(rows, range(width)), Cut(rows, range(width, 2 * width))
    whole = replace(single, inputs=2 * width)
    return replace(whole, cut=first), replace(whole, cut=second)
