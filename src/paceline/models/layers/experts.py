"""A mixture of experts, with the shared expert and the latent projections that it may have.

A shared expert is an ordinary `Mlp`, because checkpoints often quantize it differently. Its sigmoid
gate is an extra row of the router, which saves a launch.
"""

import itertools
from typing import Any

from paceline.models.layers.base import Forward, Layer, Scope
from paceline.models.layers.feed_forward import Mlp, read_activation
from paceline.models.layers.router import Router
from paceline.models.layers.weights import MatrixWeight, Norm, unsplit
from paceline.models.loading.formats import WeightFormat
from paceline.models.loading.loader import Loader
from paceline.models.loading.manifest import Expected, Form
from paceline.models.loading.shard import Cut
from paceline.platforms.expert_dispatch import across_replicas, choose_method
from paceline.platforms.mixture import Mixture, Routed
from paceline.platforms.split_ops import ExpertSpread
from paceline.platforms.tensors import Activation, Tensor, is_gated
from paceline.platforms.weights import Weights, stack_rows

_STACKS = ("experts.gate_up_proj", "experts.down_proj")  # as transformers 5 has them in memory


class Experts(MatrixWeight, Layer):
    """x + shared(norm(x)) + the mixture of MLPs that the router picks for norm(x).

    Ranks share out whole experts under expert parallelism, and otherwise each expert's columns.
    They always share out the columns of the shared expert, which LoRA can adapt.
    """

    def __init__(
        self,
        at: Scope,
        norm: Norm | None,
        router: Router,
        *,
        inner: int | None = None,
        activation: Activation | None = None,
        shared: Mlp | None = None,
        width: int | None = None,
        separate: tuple[str, ...] | None = ("gate_proj", "up_proj", "down_proj"),
        stacked: tuple[str, ...] = _STACKS,
    ) -> None:
        """A checkpoint has `separate` modules for each expert, or `stacked` tensors for all.

        In both lists, the last name is the down projection's, and the others are as `Mlp`'s `up`.
        `shared` has no norm of its own. `width` is that of the experts' inputs and outputs.
        """
        shard, count = at.shard, router.count
        self.norm, self.router, self.shared = norm, router, shared
        self.activation = activation or read_activation(at, "silu_gate", "gelu_tanh_gate")
        self._spread = ExpertSpread(count, router.routing.top_k, shard.experts(count))
        self.held = self._spread.held[shard.place.rank % len(self._spread.held)]
        self._method, self._spans_replicas = shard.expert_method, shard.place.num_replicas > 1
        self.width, self.inner = width or at.width, inner or at.config.size("intermediate_size")
        self.columns = range(self.inner)  # of each expert, those that this rank holds
        if not shard.spreads_experts:
            self.columns = shard.inner(self.inner, "columns in an expert")
        self._separate, self._stacked = separate, stacked
        self.sources = (at.name,)
        each = (2 + is_gated(self.activation)) * self.width * len(self.columns)
        self.size = router.size + len(self.held) * each

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        return self.mixture(x, step, residual=x)

    def mixture(self, x: Tensor, step: Forward, residual: Tensor | None = None) -> Tensor:
        """`residual` plus what the experts give, summed over ranks. Only it may be overwritten."""
        routed, shared = self._route(x, step), None
        if self.shared is not None:
            inner = self.shared.up(routed.x, step, self.norm if routed.norm else None)
            shared = self.shared.down(inner, step)
        return self._apply(routed, step, residual, shared)

    def _route(self, x: Tensor, step: Forward) -> Routed:
        """The result's norm is this layer's, or None if that has been applied."""
        norm = self.norm.packed if self.norm else None
        if self.router.norm is None:
            return step.ops.route(x, self.packed, norm=norm)
        routed = step.ops.route(x, self.packed, norm=self.router.norm.packed)
        return routed._replace(x=x, norm=norm)

    def _apply(
        self, routed: Routed, step: Forward, residual: Tensor | None, shared: Tensor | None
    ) -> Tensor:
        ops, group, packed = step.ops, step.group, self.packed
        if self._spans_replicas:
            assert ops.replicas is not None and step.batch is not None
            args = routed, step.batch.slots, packed, self._spread, residual, shared
            return across_replicas(ops.replicas, group, *args, method=self._method)
        if group is None:
            return ops.apply_experts(routed, packed, self.held, residual=residual, shared=shared)
        has_adapters = step.adapter_slots is not None
        method = choose_method(group, routed, self._spread, self._method, has_adapters)
        return method(group, routed, packed, self._spread, residual, shared)

    def least_bits(self, weight_format: WeightFormat, float_bits: int) -> float:
        bits = weight_format.least_bits(f"{self.sources[0]}.{self._stacked[-1]}", float_bits)
        return (self.size - self.router.size) * bits + self.router.size * float_bits

    def load(self, loader: Loader) -> None:
        mixture = self.read(loader)
        self._keep_format(mixture.ups[0], mixture.downs[0])
        if self.packed is None:
            self.packed = loader.ops.pack_experts(mixture)
        else:
            loader.ops.repack_experts(self.packed, mixture)
        if len(self.held) < self.router.count:
            loader.checkpoint.pass_over(f"{self.sources[0]}.experts.")

    def read(self, loader: Loader) -> Mixture:
        """The router, and this rank's part of the experts."""
        [at], cut = self.sources, Cut((range(self.width),), self.columns)
        stacked = [[f"{at}.{name}" for name in names] for names in (self._stacked, _STACKS)]
        stored = [names for names in stacked if loader.has_stack(names[0])]
        if stored or self._separate is None:
            *names, down = (stored or stacked)[0]
            shape = self.router.count, self.width, self.inner
            # Qwen3-VL's files have [inputs, outputs], and transformers 5 saves either way.
            turned = shape != loader.checkpoint.shape_of(down) == (shape[0], shape[2], shape[1])
            ups = self._read_stacked_ups(loader, names, turned)
            downs = loader.matrices(down, shape, self.held, cut, turned)
        else:
            ups, downs, up_cut = [], [], self._up_cut(1 + is_gated(self.activation))
            for expert in self.held:
                *names, down = (f"{at}.experts.{expert}.{name}" for name in self._separate)
                ups.append(loader.matrix(dict.fromkeys(names, self.inner), self.width, up_cut))
                downs.append(loader.matrix({down: self.width}, self.inner, cut))
        # A quantizer can leave out an expert that its samples never reached.
        ups, downs = (loader.in_one_format(f"{at}.experts", each) for each in (ups, downs))
        return Mixture(self.router.read(loader), ups, downs, self.activation)

    def other_forms(self, loaded: Form) -> list[Form]:
        """Checkpoints mostly keep each expert apart, and transformers stacks them in memory."""
        [at], count, parts = self.sources, self.router.count, 1 + is_gated(self.activation)
        layouts: list[Form] = []
        for *ups, down in dict.fromkeys([self._stacked, _STACKS]):
            up = Expected((count, parts // len(ups) * self.inner, self.width))
            stacks = dict.fromkeys(ups, up) | {down: Expected((count, self.width, self.inner))}
            layouts.append({f"{at}.{name}": one for name, one in stacks.items()})
        if self._separate is not None:
            *ups, down = self._separate
            each = dict.fromkeys(ups, Expected((self.inner, self.width)))
            each[down] = Expected((self.width, self.inner))
            names = itertools.product(self.held, each)
            layouts.append({f"{at}.experts.{i}.{name}.weight": each[name] for i, name in names})
        # Quantized experts have none of these layouts, and so no other.
        own = next((one for one in layouts if one.items() <= loaded.items()), None)
        if own is None:
            return []
        rest = {name: one for name, one in loaded.items() if name not in own}
        return [rest | one for one in layouts if one is not own]

    def _read_stacked_ups(self, loader: Loader, names: list[str], turned: bool) -> list[Weights]:
        parts = (1 + is_gated(self.activation)) // len(names)  # in each tensor
        shape, cut = (self.router.count, parts * self.inner, self.width), self._up_cut(parts)
        stacks = [loader.matrices(name, shape, self.held, cut, turned) for name in names]
        return [stack_rows(matrices) for matrices in zip(*stacks, strict=True)]

    def _up_cut(self, parts: int) -> Cut:
        """This rank's rows of a matrix that has so many `parts` of `inner` rows."""
        own, size = self.columns, parts * self.inner
        if len(own) == self.inner:
            return Cut.whole(size, self.width)
        rows = (range(at + own.start, at + own.stop) for at in range(0, size, self.inner))
        return Cut(tuple(rows), range(self.width))


class LatentExperts(Experts):
    """Experts that work in a narrower space. The router and the shared expert read the stream."""

    def __init__(
        self, at: Scope, norm: Norm, router: Router, *, width: int, bias: bool, **settings: Any
    ) -> None:
        """`bias` is for the two projections, which every rank holds whole."""
        super().__init__(at, norm, router, width=width, **settings)
        self.narrow = unsplit(at / "fc1_latent_proj", width, at.width, bias)
        self.widen = unsplit(at / "fc2_latent_proj", at.width, width, bias)

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        routed = self._route(x, step)
        norm = self.norm if routed.norm else None
        latent = routed._replace(x=self.narrow(routed.x, step, norm), norm=None)
        if self.shared is not None:
            x = self.shared.down.add_to(x, self.shared.up(routed.x, step, norm), step)
        return self.widen(self._apply(latent, step, None, None), step, residual=x)


def has_experts(at: Scope, default: bool) -> bool:
    """Whether the block at `at` does, for a family that reads `mlp_layer_types`."""
    kind = at.layer_type("dense", "sparse", field="mlp_layer_types")
    return default if kind is None else kind == "sparse"
