"""The layers that treat each token alone: a dense MLP, and a mixture of experts."""

from paceline.models.layers.base import Forward, Layer, Scope
from paceline.models.layers.weights import MatrixWeight, Norm, from_stream, to_stream
from paceline.models.loading.loader import Loader
from paceline.models.loading.shard import Cut
from paceline.platforms.expert_dispatch import mix_spread
from paceline.platforms.split_ops import ExpertSpread
from paceline.platforms.tensors import Activation, Routing, Tensor, is_gated
from paceline.platforms.weights import Weights, as_floats, format_of

# The functions that kernels have, by their names in configs.
_FUNCTIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_activation(at: Scope, *allowed: Activation, field: str = "hidden_act") -> Activation:
    """The one of `allowed` whose function the config names; if it names none, the first."""
    by_function = {activation.removesuffix("_gate"): activation for activation in allowed}
    names = {name: by_function[one] for name, one in _FUNCTIONS.items() if one in by_function}
    if (named := at.config.get(field)) is not None and str(named) not in names:
        raise at.config.bad_field(field, named, f"one of {', '.join(names)}")
    return names.get(named, allowed[0])


class Mlp(Layer):
    """x + output_norm(down(activation(up(norm(x))))). Ranks share out its inner columns."""

    def __init__(
        self,
        at: Scope,
        norm: Norm | None,
        *,
        activation: Activation | None = None,
        inner: int | None = None,
        bias: bool = False,
        output_norm: Norm | None = None,
        up: tuple[str, ...] = ("gate_proj", "up_proj"),
        down: str = "down_proj",
    ) -> None:
        """`up` names the gate and the up projection, or one module, which has the gate first."""
        activation = activation or read_activation(at, "silu_gate", "gelu_tanh_gate")
        inner = inner or at.config.size("intermediate_size")
        own = at.shard.inner(inner)
        self.norm = norm
        self.up = from_stream(at, up, [(inner, own)] * (1 + is_gated(activation)), bias, activation)
        self.down = to_stream(at / down, inner, own, bias)
        self.output_norm = output_norm

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        return self.down.add_to(x, self.up(x, step, self.norm), step, self.output_norm)


class Experts(MatrixWeight, Layer):
    """x + the mixture of MLPs that a router picks for norm(x).

    Ranks share out whole experts under expert parallelism, and otherwise each expert's columns.
    """

    def __init__(
        self,
        at: Scope,
        norm: Norm,
        *,
        renormalize: bool,
        inner: int | None = None,
        router: str = "gate",
        separate: tuple[str, str, str] | None = ("gate_proj", "up_proj", "down_proj"),
        stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj"),
    ) -> None:
        """A checkpoint has `separate` modules for each expert, or two `stacked` tensors for all."""
        config, shard = at.config, at.shard
        read_activation(at, "silu_gate")
        count = config.size("num_local_experts", config.get("num_experts"))
        top_k = config.size("num_experts_per_tok")
        if top_k > count:
            raise config.bad_field("num_experts_per_tok", top_k, f"at most {count}")
        self.norm = norm
        self._routing = Routing(top_k, renormalize)
        self._spread = ExpertSpread(count, top_k, shard.experts(count))
        self._held, self._method = self._spread.held[shard.place.shard], shard.expert_method
        self._width, self._inner = at.width, inner or config.size("intermediate_size")
        self._own = range(self._inner)
        if not shard.spreads_experts:
            self._own = shard.inner(self._inner, "columns in an expert")
        self._router, self._separate, self._stacked = router, separate, stacked
        self.sources = (at.name,)
        self.size = at.width * (count + 3 * len(self._held) * len(self._own))

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        norm, has_adapters = self.norm.packed, step.adapter_slots is not None
        if step.group is None:
            return step.ops.mix_experts(x, self.packed, norm=norm, residual=x)
        settings = self._spread, self._method, has_adapters
        return mix_spread(step.group, x, self.packed, norm, *settings)

    def load(self, loader: Loader) -> None:
        [at], count = self.sources, self._spread.num_experts
        router = as_floats(loader.stored(f"{at}.{self._router}", count, self._width))
        gate_ups, downs = map(_in_one_format, self._read(loader))
        self._keep_format(gate_ups[0], downs[0])
        if self.packed is None:
            self.packed = loader.ops.pack_experts(router, gate_ups, downs, self._routing)
        else:
            loader.ops.repack_experts(self.packed, router, gate_ups, downs, self._routing)
        if len(self._held) < count:
            loader.checkpoint.pass_over(f"{at}.experts.")

    def _read(self, loader: Loader) -> tuple[list[Weights], list[Weights]]:
        [at], width, inner, own = self.sources, self._width, self._inner, self._own
        up_cut = Cut((own, range(inner + own.start, inner + own.stop)), range(width))
        down_cut = Cut((range(width),), own)
        gate_ups, downs = (f"{at}.{name}" for name in self._stacked)
        if self._separate is None or gate_ups in loader.checkpoint:
            count = self._spread.num_experts
            return (
                loader.matrices(gate_ups, (count, 2 * inner, width), self._held, up_cut),
                loader.matrices(downs, (count, width, inner), self._held, down_cut),
            )
        names = [[f"{at}.experts.{e}.{name}" for name in self._separate] for e in self._held]
        return (
            [loader.matrix({gate: inner, up: inner}, width, up_cut) for gate, up, _ in names],
            [loader.matrix({down: width}, inner, down_cut) for _, _, down in names],
        )


def _in_one_format(matrices: list[Weights]) -> list[Weights]:
    """A quantizer can leave out an expert that its samples never reached. Then all are widened."""
    return matrices if len(set(map(format_of, matrices))) == 1 else [*map(as_floats, matrices)]
