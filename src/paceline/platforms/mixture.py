"""A mixture of experts: how it routes, its weights on their way to a platform, and its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from paceline.platforms.tensors import Activation, Norm, Tensor
from paceline.platforms.weights import Weights


@dataclass(frozen=True)
class Routing:
    """A token goes to the `top_k` experts with the best scores, the lowest index first.

    An expert's share of the token is its score. All of this is computed in float32.
    """

    top_k: int
    renormalize: bool  # whether the shares are divided by their sum
    # Whether scores are the logits' sigmoids, and not their softmax. Such a router's matrix keeps
    # float32's precision whatever the engine's type, as it does in transformers.
    sigmoid: bool = False
    # The experts form equal groups, and a token chooses within the `top_groups` that have the best
    # experts. With `sigmoid`, a group's two best are added up.
    groups: int = 1
    top_groups: int = 1
    epsilon: float = 0.0  # only with `sigmoid`: added to the sum that renormalizes
    softcap: float | None = None  # logits become softcap * tanh(logit / softcap)
    gates_shared: bool = False  # whether the router has one more row, for `Routed.gates`


@dataclass(frozen=True)
class RouterWeights:
    routing: Routing
    matrix: torch.Tensor  # [experts + gates_shared, hidden]
    bias: torch.Tensor | None = None  # a value for each row
    # float32 [experts], only with `sigmoid`: added to scores for the choice, and not for shares.
    selection_bias: torch.Tensor | None = None
    factors: torch.Tensor | None = None  # float32 [experts]: multiply the shares, last of all


@dataclass(frozen=True)
class Mixture:
    """A whole router, and the experts that one rank holds. Each list has one format."""

    router: RouterWeights
    ups: Sequence[Weights]  # with a gated activation, the gate's rows come first
    downs: Sequence[Weights]
    activation: Activation = "silu_gate"
    up_biases: torch.Tensor | None = None  # [experts held, rows], as is the next
    down_biases: torch.Tensor | None = None


class Routed(NamedTuple):
    """Tokens on their way to experts, which read norm(x). A layer may replace those two."""

    x: Tensor  # [T, the experts' inputs]
    norm: Norm | None
    chosen: Tensor  # int32 [T, top_k]: numbered among all of the layer's experts; -1 for none
    shares: Tensor  # float32 [T, top_k]
    gates: Tensor | None = None  # float32 [T, 1]: the sigmoid of the router's extra logit
