"""The router of a mixture of experts: its settings in a config, and its tensors."""

import torch

from paceline.config import ModelConfig
from paceline.models.layers.base import Module, Scope
from paceline.models.layers.weights import Norm
from paceline.models.loading.loader import Loader
from paceline.platforms.mixture import RouterWeights, Routing
from paceline.platforms.weights import as_floats


class Router(Module):
    """Scores the experts for each token. `Experts` packs it together with them."""

    def __init__(
        self,
        at: Scope,
        *,
        renormalize: bool,
        sigmoid: bool = False,
        bias: bool = False,
        selection_bias: Scope | None = None,
        grouped: bool = False,
        epsilon: float = 1e-20,
        softcap: float | None = None,
        scale: float = 1.0,
        expert_scales: Scope | None = None,
        shared_gate: Scope | None = None,
        norm: Norm | None = None,
        top_k: str = "num_experts_per_tok",
    ) -> None:
        """`Routing` explains most settings. `top_k` names the config's field.

        Shares are multiplied by `scale`, and by the tensor `expert_scales`. The sigmoid of the
        module `shared_gate` multiplies the shared expert. With a `norm` of its own, the router
        does not read the experts' norm.
        """
        config, self.norm = at.config, norm
        self.count = count = count_experts(config)
        if (chosen := config.size(top_k)) > count:
            raise config.bad_field(top_k, chosen, f"at most {count}")
        groups = _read_groups(config, count, chosen) if grouped else (1, 1)
        epsilon, gates = epsilon if sigmoid else 0.0, shared_gate is not None
        self.routing = Routing(chosen, renormalize, sigmoid, *groups, epsilon, softcap, gates)
        self.size = (count + gates) * at.width
        self._at, self._has_bias, self._scale = at, bias, scale
        self._vectors, self._shared_gate = (selection_bias, expert_scales), shared_gate

    def read(self, loader: Loader) -> RouterWeights:
        name, count, width = self._at.name, self.count, self._at.width
        matrix = as_floats(loader.stored(name, count, width))
        if self._shared_gate is not None:
            gate = as_floats(loader.stored(self._shared_gate.name, 1, width))
            matrix = torch.cat([matrix, gate])
        bias = loader.tensor(f"{name}.bias", count) if self._has_bias else None
        selection_bias, factors = (
            None if at is None else loader.tensor(at.name, count).float().clone()
            for at in self._vectors
        )
        if self._scale != 1:
            factors = matrix.new_ones(count, dtype=torch.float32) if factors is None else factors
            factors *= self._scale
        return RouterWeights(self.routing, matrix, bias, selection_bias, factors)


def grouped_router(at: Scope) -> Router:
    """DeepSeek V3's router, which many families have taken over with its config's fields."""
    return Router(
        at,
        renormalize=bool(at.with_defaults(norm_topk_prob=True).config.get("norm_topk_prob")),
        sigmoid=True,
        selection_bias=at / "e_score_correction_bias",
        grouped=True,
        scale=at.config.number("routed_scaling_factor", 1),
    )


def count_experts(config: ModelConfig) -> int:
    """An error names the field as this config spells it. `load` has made the spellings agree."""
    names = ("n_routed_experts", "moe_num_experts", "num_experts")
    name = next((name for name in names if name in config.fields), "num_local_experts")
    count = config.get("num_local_experts", config.get(name))
    return config.with_fields(**{name: count}).size(name)


def _read_groups(config: ModelConfig, count: int, top_k: int) -> tuple[int, int]:
    groups, top_groups = config.size("n_group", 1), config.size("topk_group", 1)
    if count % groups or groups > max(count // 2, 1):
        raise config.bad_field("n_group", groups, f"a divisor of {count} experts, at most half")
    if not (least := -(-top_k // (count // groups))) <= top_groups <= groups:
        expected = f"from {least} to {groups}, so that its groups hold a token's {top_k} experts"
        raise config.bad_field("topk_group", top_groups, expected)
    return groups, top_groups
