"""Attention through the KV cache, with the projections before and after it."""

from typing import Literal

from paceline.models.layers.base import Forward, KvCache, Layer, Scope
from paceline.models.layers.cache_scales import CacheScales
from paceline.models.layers.rotary import RotaryTable, read_rotary
from paceline.models.layers.weights import Norm, NormKind, from_stream, to_stream
from paceline.platforms.tensors import AttentionLayer, AttentionSpec, Tensor


class Attention(Layer):
    """x + output_norm(output(attend(qkv(norm(x))))). Ranks share out its heads."""

    def __init__(
        self,
        at: Scope,
        norm: Norm | None,
        *,
        bias: bool | None = None,
        output_bias: bool | None = None,
        head_norm: NormKind | None = None,
        output_norm: Norm | None = None,
        rotary: Literal["whole", "partial"] | None = "whole",
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        causal: bool = True,
        qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj"),
        output: str = "o_proj",
    ) -> None:
        """The heads' sizes, the rotation and, by default, the biases come from the config.

        `head_norm` norms each head's queries and keys. `qkv` may name one fused module. A
        "partial" `rotary` lets the config's partial_rotary_factor leave a part of each head still.
        """
        num_heads, num_kv_heads, dim = head_sizes(at)
        bias = bool(at.config.get("attention_bias")) if bias is None else bias
        output_bias = bias if output_bias is None else output_bias
        self.heads = heads = at.shard.heads(num_heads, num_kv_heads)
        q, k = (range(run.start * dim, run.stop * dim) for run in (heads.queries, heads.keys))
        self.parts = [(num_heads * dim, q), (num_kv_heads * dim, k), (num_kv_heads * dim, k)]

        self.norm = norm
        self.qkv = from_stream(at, qkv, self.parts, bias)
        self.head_norms = [head_norm(at / f"{x}_norm", dim) for x in "qk"] if head_norm else []
        self.rotary = rotary and RotaryTable(read_rotary(at.config, dim, rotary == "partial"))
        sizes, scale = (len(heads.queries), len(heads.keys), dim), scale or dim**-0.5
        self.cache = KvCache(AttentionSpec(*sizes, scale, window, softcap, causal))
        gain = self.rotary.rotary.gain if self.rotary else 1.0
        self.cache_scales = CacheScales(at, self.qkv, norm, len(k), gain)
        self.cache_scales.key_norm = self.head_norms[1] if head_norm else None
        self.output = to_stream(at / output, num_heads * dim, q, output_bias)
        self.output_norm = output_norm

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        x, attended = step.trim(x, self.attend(self.project(x, step), step))
        return self.output.add_to(x, attended, step, self.output_norm)

    def project(self, x: Tensor, step: Forward) -> Tensor:
        """This rank's queries, keys and values, side by side."""
        return self.qkv(x, step, self.norm)

    def attend(self, qkv: Tensor, step: Forward) -> Tensor:
        assert step.batch is not None
        q_norm, k_norm = [norm.packed for norm in self.head_norms] or [None, None]
        rotary, scales = self.rotary.packed if self.rotary else None, self.cache_scales.packed
        layer = AttentionLayer(self.cache.spec, rotary, q_norm, k_norm, scales)
        return step.ops.attention(qkv, layer, step.caches[self.cache], step.batch)


def head_sizes(at: Scope) -> tuple[int, int, int]:
    """The numbers of query heads and of key heads over all ranks, and the size of each."""
    config = at.config
    num_heads = config.size("num_attention_heads")
    num_kv_heads = config.size("num_key_value_heads", num_heads)
    dim = config.size("head_dim", at.width // num_heads)
    if num_heads % num_kv_heads:
        raise config.bad_field("num_key_value_heads", num_kv_heads, f"a divisor of {num_heads}")
    if dim % 2:
        raise config.bad_field("head_dim", dim, "even")
    return num_heads, num_kv_heads, dim


def read_window(at: Scope, slides: bool | None = None) -> int | None:
    """The window of the block at `at`, for a family that reads `layer_types`.

    `slides` says whether the block has one where the config has no such list.
    """
    config, known = at.config, ("full_attention", "sliding_attention")
    if (kinds := config.get("layer_types")) is not None:
        count = config.size("num_hidden_layers")
        if not isinstance(kinds, list) or len(kinds) < count or any(k not in known for k in kinds):
            raise config.bad_field("layer_types", kinds, f"a list of {count} from {known}")
        slides = kinds[at.index] == "sliding_attention"
    return window_size(at) if slides else None


def window_size(at: Scope) -> int | None:
    return None if at.config.get("sliding_window") is None else at.config.size("sliding_window")
