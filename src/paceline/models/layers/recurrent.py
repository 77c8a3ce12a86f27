"""The layers that mix tokens through a state of fixed size. Ranks share out their heads."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch

from paceline.exceptions import ConfigError
from paceline.models.layers.base import Forward, Layer, Scope, StateCache, Weight
from paceline.models.layers.feed_forward import read_activation
from paceline.models.layers.weights import (
    Linear,
    Norm,
    from_stream,
    stacked_rows,
    to_stream,
    unsplit,
)
from paceline.models.loading.loader import Loader
from paceline.models.loading.manifest import Expected, Form
from paceline.models.loading.shard import Cut, as_slice, scaled
from paceline.ops import Op, recurrent
from paceline.platforms import tensors
from paceline.platforms.split_ops import SplitNorm
from paceline.platforms.tensors import StateSpec, Tensor

_Parts = list[tuple[int, range]]  # runs of columns: each one's size, and what this rank holds of it


class _Recurrent(Layer):
    """x + output(mix(norm(x)))."""

    output: Linear
    cache: StateCache
    op: Op
    # The layers list it, so that it is reported if it has no kernel. `Network.begin` calls it.
    planner: Op

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        x, mixed = step.trim(x, self.mix(x, step))
        return self.output.add_to(x, mixed, step)

    def mix(self, x: Tensor, step: Forward) -> Tensor:
        raise NotImplementedError

    def _declare(self, op: Op, spec: StateSpec) -> None:
        self.op, self.planner, self.cache = op, recurrent.plan_states, StateCache(spec)

    def _run(self, step: Forward, x: Tensor, *others: Tensor, **settings: Any) -> Tensor:
        assert step.batch is not None and step.batch.states is not None
        out = step.ops.empty_like(x, x.shape[0], len(self.output.cut.columns))
        state = [array for array in step.states[self.cache] if array is not None]
        settings |= {
            "tail": step.batch.states.tail,
            "has_prefills": step.batch.shape.num_prefills > 0,
        }
        return self.op(step.ops, out, x, *others, *state, step.state_plan, **settings)


class ShortConv(_Recurrent):
    """LFM2's: a convolution over a few tokens, between two gates."""

    def __init__(self, at: Scope, norm: Norm, *, conv_width: int, bias: bool) -> None:
        channels = at.width, at.shard.inner(at.width, "channels")
        self.norm = norm
        self.input = from_stream(at, ("in_proj",), [channels] * 3, bias)
        self.conv = _Convolution(at / "conv", [channels], conv_width, bias)
        self.output = to_stream(at / "out_proj", *channels, bias)
        self._declare(recurrent.short_conv, StateSpec(conv_width, len(channels[1])))

    def mix(self, x: Tensor, step: Forward) -> Tensor:
        return self._run(step, self.input(x, step, self.norm), self.conv.packed)


class GatedDeltaNet(_Recurrent):
    """Qwen's linear attention."""

    def __init__(
        self,
        at: Scope,
        norm: Norm | None,
        *,
        interleaved: bool = False,
        gate_is_sigmoid: bool = False,
    ) -> None:
        """Qwen3-Next's projections are `interleaved`: each key head's outputs come together."""
        config = at.config
        read_activation(at, "silu_gate")  # of the convolution
        num_keys, num_heads = (config.size(f"linear_num_{x}_heads") for x in ("key", "value"))
        key_dim, value_dim = (config.size(f"linear_{x}_head_dim") for x in ("key", "value"))
        if num_heads % num_keys:
            raise config.bad_field("linear_num_key_heads", num_keys, f"a divisor of {num_heads}")
        heads = at.shard.heads(num_heads, num_keys)
        qk, v = _part(num_keys, heads.keys, key_dim), _part(num_heads, heads.queries, value_dim)
        gate = num_heads, heads.queries
        self._settings = {"key_heads": len(heads.keys), "gate_is_sigmoid": gate_is_sigmoid}
        self._eps = config.number("rms_norm_eps", 1e-6)

        self.norm = norm
        if interleaved:
            sizes = {"in_proj_qkvz": 2 * (qk[0] + v[0]), "in_proj_ba": 2 * num_heads}
            q, k, values, z = _interleaved_rows([qk, qk, v, v], num_keys)
            b, a = _interleaved_rows([gate, gate], num_keys, sizes["in_proj_qkvz"])
            rows = (*z, *q, *k, *values, *b, *a)
        else:
            sizes = {"in_proj_z": v[0], "in_proj_qkv": 2 * qk[0] + v[0]}
            sizes |= {"in_proj_b": num_heads, "in_proj_a": num_heads}
            rows = stacked_rows([v, qk, qk, v, gate, gate])
        modules = {(at / name).name: size for name, size in sizes.items()}
        self.input = Linear(modules, at.width, Cut(rows, range(at.width)))
        conv_width = config.size("linear_conv_kernel_dim")
        self.conv = _Convolution(at / "conv1d", [qk, qk, v], conv_width, False)
        self.rates = _rates(at, gate, "dt_bias")
        self.gain = _Vectors([at / "norm.weight"], (value_dim, range(value_dim)), lambda x: x[0])
        self.output = to_stream(at / "out_proj", *v, False)
        columns = 2 * len(qk[1]) + len(v[1]) + 2 * len(heads.queries)
        shape = len(heads.queries), key_dim, value_dim
        self._declare(recurrent.delta_rule, StateSpec(conv_width, columns, shape))

    def mix(self, x: Tensor, step: Forward) -> Tensor:
        inputs = self.input(x, step, self.norm)
        vectors = self.conv.packed, self.rates.packed, self.gain.packed
        return self._run(step, inputs, *vectors, eps=self._eps, **self._settings)


class KimiDelta(_Recurrent):
    """Kimi delta attention: a gated delta net whose decay differs by the key's dimension."""

    def __init__(
        self,
        at: Scope,
        norm: Norm,
        *,
        num_heads: int,
        dim: int,
        conv_width: int,
        is_low_rank: bool,
        bound: float | None = None,
    ) -> None:
        """The projections of the gate and the decay may be low-rank. `kimi_delta` has `bound`."""
        read_activation(at, "silu_gate")  # of the convolution
        own = at.shard.heads(num_heads, num_heads).queries
        inner, b = _part(num_heads, own, dim), (num_heads, own)
        self._settings = {"bound": bound, "eps": at.config.number("rms_norm_eps", 1e-6)}

        self.norm, names, parts = norm, ("q_proj", "k_proj", "v_proj", "b_proj"), [inner] * 3
        self.narrow: list[Linear] = []
        self.widen: list[Linear] = []
        if is_low_rank:
            self.input = from_stream(at, names, [*parts, b], False)
            self.narrow = [unsplit(at / f"{x}_a_proj", dim, at.width) for x in "gf"]
            latent = at.with_fields(hidden_size=dim)
            self.widen = [from_stream(latent, (f"{x}_b_proj",), [inner], False) for x in "gf"]
        else:
            self.input = from_stream(
                at, ("g_proj", *names, "f_proj"), [inner, *parts, b, inner], False
            )
        apart = [at / f"{x}_conv1d" for x in "qkv"]
        self.conv = _Convolution(at / "conv1d", parts, conv_width, False, apart)
        self.rates = _RatesByKey(at, num_heads, own, dim)
        self.gain = _Vectors([at / "o_norm.weight"], (dim, range(dim)), lambda x: x[0])
        self.output = to_stream(at / "o_proj", *inner, False)
        columns = 4 * len(inner[1]) + len(own)
        self._declare(recurrent.kimi_delta, StateSpec(conv_width, columns, (len(own), dim, dim)))

    def mix(self, x: Tensor, step: Forward) -> Tensor:
        inputs = self.input(x, step, self.norm)
        if self.widen:
            pairs = zip(self.narrow, self.widen, strict=True)
            z, a = (widen(narrow(x, step, self.norm), step) for narrow, widen in pairs)
            inputs = _side_by_side(step, z, inputs, a)
        vectors = self.conv.packed, self.rates.packed, self.gain.packed
        return self._run(step, inputs, *vectors, **self._settings)


class Mamba2(_Recurrent):
    def __init__(
        self,
        at: Scope,
        norm: Norm,
        *,
        num_heads: int,
        head_dim: int,
        state_size: int,
        groups: tuple[str, int],
        conv_width: int,
        conv_bias: bool,
        bias: bool,
        eps: float,
    ) -> None:
        """`groups` is the config's field for their number, and its default.

        The heads of a group share their keys and queries, and a norm with `eps`.
        """
        num_groups = at.config.size(*groups)
        if num_heads % num_groups:
            raise at.config.bad_field(groups[0], num_groups, f"a divisor of {num_heads}")
        heads, ranks = at.shard.heads(num_heads, num_groups), at.shard.place.num_shards
        if 1 < num_groups < ranks:
            raise ConfigError(
                f"tensor_parallel_size is {ranks}, but the model's Mamba layers have only "
                f"{num_groups} groups. Lower it to {num_groups} or less."
            )
        inner = _part(num_heads, heads.queries, head_dim)
        bc, dt = _part(num_groups, heads.keys, state_size), (num_heads, heads.queries)
        self._settings = {"groups": len(heads.keys), "step_limits": _step_limits(at)}
        self._eps, self._inner = eps, inner[0]

        self.norm = norm
        self.input = from_stream(at, ("in_proj",), [inner, inner, bc, bc, dt], bias)
        self.conv = _Convolution(at / "conv1d", [inner, bc, bc], conv_width, conv_bias)
        self.rates = _rates(at, dt, "dt_bias", "D")
        self.gain = _Vectors([at / "norm.weight"], inner, lambda x: x[0])
        self._shares_group = heads.copies > 1
        self.output = to_stream(at / "out_proj", *inner, bias)
        columns = len(inner[1]) + 2 * len(bc[1]) + len(heads.queries)
        shape = len(heads.queries), state_size, head_dim
        self._declare(recurrent.mamba2, StateSpec(conv_width, columns, shape))

    def mix(self, x: Tensor, step: Forward) -> Tensor:
        vectors = self.conv.packed, self.rates.packed, self.gain.packed
        eps = None if self._shares_group else self._eps
        y = self._run(step, self.input(x, step, self.norm), *vectors, eps=eps, **self._settings)
        if not self._shares_group:
            return y
        assert step.group is not None
        norm = SplitNorm(tensors.Norm(self.gain.packed, self._eps), self._inner)
        return step.group.normalize(y, [norm])


class _Convolution(Weight):
    """A causal convolution of each channel alone, as float32 [taps and then the bias, channels]."""

    def __init__(
        self, at: Scope, parts: _Parts, width: int, has_bias: bool, apart: Sequence[Scope] = ()
    ) -> None:
        """A checkpoint may keep equal parts in the modules `apart`."""
        self.sources = at.name, *(one.name for one in apart)
        self._width, self._has_bias = width, has_bias
        self._channels, self._rows = sum(size for size, _ in parts), stacked_rows(parts)
        self.size = (width + 1) * sum(map(len, self._rows))

    def load(self, loader: Loader) -> None:
        (name, *apart), channels = self.sources, self._channels
        names = apart if apart and f"{name}.weight" not in loader.checkpoint else [name]
        shape = channels // len(names), 1, self._width
        taps = torch.cat([loader.tensor(f"{one}.weight", *shape) for one in names])[:, 0].T.float()
        bias = loader.tensor(f"{name}.bias", channels) if self._has_bias else taps[0] * 0
        whole = torch.cat([taps, bias[None].float()])
        own = torch.cat([whole[:, as_slice(rows)] for rows in self._rows], dim=1)
        self._keep(loader.ops, loader.ops.pack_vector(own))

    def other_forms(self, loaded: Form) -> list[Form]:
        """Checkpoints keep the parts apart, and transformers joins them in memory."""
        if len(self.sources) == 1:
            return []
        names = self.sources[1:] if f"{self.sources[0]}.weight" in loaded else self.sources[:1]
        each = Expected((self._channels // len(names), 1, self._width))
        return [{f"{name}.weight": each for name in names}]


class _Vectors(Weight):
    """This rank's part of vectors of one size, stacked in float32 and then put through `edit`."""

    def __init__(
        self,
        places: Sequence[Scope],
        part: tuple[int, range],
        edit: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        self._names, (self._length, self._own), self._edit = [at.name for at in places], part, edit
        self.sources = (self._names[0].rpartition(".")[0],)
        self.size = len(places) * len(self._own)

    def load(self, loader: Loader) -> None:
        window = (as_slice(self._own),)
        rows = [loader.tensor(name, self._length, window=window).float() for name in self._names]
        self._keep(loader.ops, loader.ops.pack_vector(self._edit(torch.stack(rows))))


class _RatesByKey(Weight):
    """As `kimi_delta` takes them. The stored rates are one for each head."""

    def __init__(self, at: Scope, num_heads: int, own: range, dim: int) -> None:
        self._at, self._shape, self._own = at, (num_heads, dim), own
        self.sources, self.size = (at.name,), 2 * len(own) * dim

    def load(self, loader: Loader) -> None:
        (heads, dim), logs = self._shape, (self._at / "A_log").name
        shape = (1, 1, heads, 1) if len(loader.checkpoint.shape_of(logs) or ()) == 4 else (heads,)
        rates = -loader.tensor(logs, *shape).float().view(heads, 1).exp().expand(heads, dim)
        bias = loader.tensor((self._at / "dt_bias").name, heads * dim).float().view(heads, dim)
        own = torch.stack([rates, bias])[:, as_slice(self._own)].flatten(1)
        self._keep(loader.ops, loader.ops.pack_vector(own))


def _side_by_side(step: Forward, *parts: Tensor) -> Tensor:
    starts = list(accumulate((part.shape[1] for part in parts), initial=0))
    joined = step.ops.empty_like(parts[0], parts[0].shape[0], starts[-1])
    for part, start in zip(parts, starts, strict=False):
        step.ops.copy_columns(joined, part, start)
    return joined


def _rates(at: Scope, heads: tuple[int, range], *others: str) -> _Vectors:
    """Each head's decay rate, which is stored as the logarithm of its magnitude, then `others`."""
    places = [at / name for name in ("A_log", *others)]
    return _Vectors(places, heads, lambda rows: torch.cat([-rows[:1].exp(), rows[1:]]))


def _part(count: int, own: range, size: int) -> tuple[int, range]:
    """The columns of `count` heads of `size` each, and those of this rank's heads."""
    return count * size, scaled(own, size)


def _interleaved_rows(parts: _Parts, num_groups: int, start: int = 0) -> list[list[range]]:
    """This rank's rows of each part, where each group in turn has its slice of every part."""
    stride, found = sum(size for size, _ in parts) // num_groups, []
    for size, own in parts:
        run, rows = size // num_groups, []
        for group in range(own.start // run, -(-own.stop // run)):
            shift = start + group * (stride - run)
            first, stop = max(own.start, group * run), min(own.stop, (group + 1) * run)
            rows.append(range(first + shift, stop + shift))
        found.append(rows)
        start += run
    return found


def _step_limits(at: Scope) -> tuple[float, float]:
    stated = at.config.get("time_step_limit", [0.0, math.inf])
    # transformers 5 writes infinity as {"__float__": "Infinity"}, since JSON has no such number.
    limits = [
        math.inf if limit == {"__float__": "Infinity"} else limit
        for limit in (stated if isinstance(stated, list | tuple) else [])
    ]
    if len(limits) != 2 or not all(type(x) in (int, float) for x in limits):
        raise at.config.bad_field("time_step_limit", stated, "a pair of numbers")
    return float(limits[0]), float(limits[1])
