"""Qwen4's n-gram embeddings: hashed rows of a table that stays in the host's memory."""

import math
from collections.abc import Iterator
from itertools import accumulate, count, islice

import numpy as np
import torch

from paceline.console.units import format_bytes
from paceline.exceptions import ConfigError, ModelLoadError
from paceline.models.layers.base import Forward, Layer, Scope, StateCache, Weight
from paceline.models.layers.sparse import token_rows
from paceline.models.layers.weights import Linear
from paceline.models.loading.checkpoint import FLOATS
from paceline.models.loading.formats import WeightFormat
from paceline.models.loading.loader import Loader
from paceline.models.loading.manifest import Expected, Form
from paceline.models.loading.shard import Cut, scaled
from paceline.ops import apply_gates, ngrams, recurrent, sparse, streams
from paceline.platforms.tensors import StateSpec, Tensor
from paceline.process.host import HostMemory

_CPU = torch.device("cpu")
_WORD = 2**64
_LARGEST_SIZE = 2**32  # of a head's part of the table
# How the names begin of other ranks' shards, of what follows from the sizes, and of statistics.
_UNREAD = "ngram_embedding.shard_", "ngram_heads_offsets", "hashstats_", "token_lookup"


class NgramEmbedding(Layer):
    """Adds to each stream what the last few tokens look up, and a convolution of that over time.

    Ranks share out the table's heads.
    """

    def __init__(self, at: Scope, number: int, end_id: int) -> None:
        """`number` counts the model's layers of this kind."""
        config = at.config
        size, self._eps = config.size("hc_count") * at.width, config.number("rms_norm_eps", 1e-6)
        self.table = table = _Table(at / "ple_embedding", number, end_id)
        modules = {(at / "key_proj").name: size, (at / "value_proj").name: at.width}
        cut = Cut((range(size + at.width),), table.columns)
        self.kv = Linear(modules, table.width, cut)
        self.vectors = _Vectors(at, size)
        self.cache = StateCache(StateSpec(self.vectors.conv_width, size))
        self.ops = [sparse.find_rows, ngrams.look_up_ngrams, ngrams.gate_ngrams]
        self.ops += [recurrent.plan_states, recurrent.short_conv]
        self.ops += [apply_gates, streams.add_to_streams]

    def __call__(self, x: Tensor, step: Forward) -> Tensor:
        ops, batch, (gains, conv) = step.ops, step.batch, self.vectors.packed
        assert batch is not None and batch.states is not None
        kv = self.kv.add_to(None, self.table.look_up(x, step), step)
        inputs = ops.empty_like(x, x.shape[0], 3 * x.shape[1])
        x = ngrams.gate_ngrams(ops, x, inputs, kv, gains, eps=self._eps)
        y = recurrent.short_conv(
            ops,
            *(ops.empty_like(x, *x.shape), inputs, conv),
            *(step.states[self.cache].recent, step.state_plan),
            tail=batch.states.tail,
            has_prefills=batch.shape.num_prefills > 0,
        )
        silu = apply_gates(ops, y, y, start=0, run=1, function="sigmoid")
        return streams.add_to_streams(ops, x, silu, None)


class _Vectors(Weight):
    """The three norms' gains, and the dilated convolution as a wider one with zeros between."""

    def __init__(self, at: Scope, size: int) -> None:
        self._taps = at.config.size("ple_conv_kernel_size")
        self._at, self._size, self._dilation = at, size, at.config.size("ngram_size")
        self.conv_width = (self._taps - 1) * self._dilation + 1
        self.sources, self.size = (at.name,), (self.conv_width + 4) * size

    def load(self, loader: Loader) -> None:
        ops, name, size = loader.ops, self._at.name, self._size
        gains = [loader.tensor(f"{name}.norm_{x}.weight", size) for x in ("key", "query", "conv")]
        taps = loader.tensor(f"{name}.conv1d.weight", size, 1, self._taps)[:, 0].T.float()
        conv = taps.new_zeros(self.conv_width + 1, size)
        conv[: self.conv_width : self._dilation] = taps
        self._keep(ops, [ops.pack_vector(torch.stack(gains).float() + 1), ops.pack_vector(conv)])


class _Table(Weight):
    """Each head has a run of rows, of a prime length. A checkpoint cuts the table into shards."""

    def __init__(self, at: Scope, number: int, end_id: int) -> None:
        config = at.config
        self._at, self._number, self._end_id = at, number, end_id
        self._length = config.size("ngram_size", least=2)
        self._per_length = config.size("heads_per_ngram")
        self.width = config.size("ple_embed_dim", at.width)
        heads = (self._length - 1) * self._per_length
        if self.width % heads:
            raise config.bad_field("ple_embed_dim", self.width, f"a multiple of {heads} heads")
        if (base := config.size("ngram_vocab_size_base")) > _LARGEST_SIZE:
            raise config.bad_field("ngram_vocab_size_base", base, f"at most {_LARGEST_SIZE}")
        self._dim, self._own = self.width // heads, at.shard.heads(heads, heads).queries
        self.columns = scaled(self._own, self._dim)
        self._sizes = list(islice(_primes_from(base), number * heads, (number + 1) * heads))
        self._starts = list(accumulate(self._sizes, initial=0))
        unit = config.size("make_ngram_vocab_size_divisible_by")
        self._num_rows = -(-self._starts[-1] // unit) * unit
        self._rows = range(self._starts[self._own.start], self._starts[self._own.stop])
        self._seed = config.size("seed", least=0)
        self._host: torch.Tensor | None = None
        self.sources = (at.name,)

    def least_bits(self, weight_format: WeightFormat, float_bits: int) -> float:
        """None of it is on the device."""
        return 0

    def look_up(self, like: Tensor, step: Forward) -> Tensor:
        batch, out = step.batch, step.ops.empty_like(like, like.shape[0], len(self.columns))
        assert batch is not None
        tensors = out, batch.tables.tokens, batch.positions, token_rows(step), *self.packed
        return ngrams.look_up_ngrams(step.ops, *tensors, table=self._host, end_id=self._end_id)

    def load(self, loader: Loader) -> None:
        ops, checkpoint, name = loader.ops, loader.checkpoint, f"{self._at.name}.ngram_embedding"
        if checkpoint.is_random:
            scheme = loader.weight_format.scheme_of(name)
            is_fp8 = scheme is not None and scheme.kind == "fp8"
        else:
            is_fp8 = f"{name}.weight_scale" in checkpoint
        scale = torch.ones(1)
        if is_fp8 and not checkpoint.is_random:
            shape = () if checkpoint.shape_of(f"{name}.weight_scale") == () else (1,)
            scale = checkpoint.read(f"{name}.weight_scale", shape, _CPU).float().view(1)
        ops.synchronize()  # on a second load, a step may still be reading the table
        for first, rows in self._read_rows(loader, name, is_fp8):
            self._host_table(loader, rows.dtype)[first : first + len(rows)] = rows
        hashes = self._hashes(loader).view(np.int32)
        self._keep(ops, [ops.upload(hashes), ops.upload(scale.numpy())])
        checkpoint.pass_over(*(f"{self._at.name}.{start}" for start in _UNREAD))

    def other_forms(self, loaded: Form) -> list[Form]:
        """transformers joins the shards in memory."""
        name = f"{self._at.name}.ngram_embedding"
        shards = [one for tensor, one in loaded.items() if tensor.startswith(f"{name}.shard_")]
        if not shards:
            return []
        rest = {tensor: one for tensor, one in loaded.items() if ".shard_" not in tensor}
        return [rest | {f"{name}.weight": Expected((self._num_rows, self._dim), shards[0].types)}]

    def _read_rows(
        self, loader: Loader, name: str, is_fp8: bool
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """This rank's rows in pieces, each with its place among them."""
        checkpoint, own = loader.checkpoint, self._rows
        if checkpoint.is_random:  # one piece again and again, since drawing them all takes minutes
            piece = checkpoint.read(f"{name}.weight", (2**16, self._dim), _CPU)
            piece = piece.to(torch.float8_e4m3fn) if is_fp8 else piece
            for first in range(0, len(own), len(piece)):
                yield first, piece[: len(own) - first]
            return
        names = [f"{name}.weight"]
        if names[0] not in checkpoint:
            num_shards = self._at.config.size("split_ngram_parts")
            names = [f"{name}.shard_{index}.weight" for index in range(num_shards)]
        step = -(-self._num_rows // len(names))
        for start, shard in zip(range(0, own.stop, step), names, strict=False):
            if start + step > own.start:
                shape = min(step, self._num_rows - start), self._dim
                window = (slice(max(own.start - start, 0), min(own.stop - start, step)),)
                types = ("F8_E4M3",) if is_fp8 else FLOATS
                yield max(start - own.start, 0), checkpoint.read(shard, shape, _CPU, types, window)

    def _host_table(self, loader: Loader, dtype: torch.dtype) -> torch.Tensor:
        if self._host is None:
            shape = len(self._rows), self._dim
            size, free = math.prod(shape) * dtype.itemsize, HostMemory().usage().free
            if size > free:
                raise ConfigError(
                    f"The n-gram table of {self._at.config.files.model} needs {format_bytes(size)} "
                    f"of the host's memory, but only {format_bytes(free)} is free. Free some, or "
                    "use a checkpoint whose table is in FP8."
                )
            self._host = loader.ops.host_table(shape, dtype)
        if (self._host.itemsize == 1) != (dtype.itemsize == 1):
            raise ModelLoadError(
                f"The new {self._at.name} is not quantized as the loaded one is, "
                "so it cannot take its place. Start a new engine."
            )
        return self._host

    def _hashes(self, loader: Loader) -> np.ndarray:
        """For this rank's heads, as `look_up_ngrams` takes them."""
        factors = self._stored(loader, "layer_multipliers", self._seeded_factors())
        if self._stored(loader, "ngram_heads_vocab_sizes", self._sizes) != self._sizes:
            raise ModelLoadError(
                f"The tensor {self._at.name}.ngram_heads_vocab_sizes does not follow from "
                "ngram_vocab_size_base in config.json. Check that the config belongs to these "
                "weights."
            )
        lines = np.zeros((len(self._own), self._length + 2), np.int64)
        for line, head in zip(lines, self._own, strict=True):
            length = 2 + head // self._per_length
            line[:length] = factors[:length]
            line[-2:] = self._sizes[head], self._starts[head] - self._rows.start
        return lines

    def _stored(self, loader: Loader, tensor: str, usual: list[int]) -> list[int]:
        name = (self._at / tensor).name
        if loader.checkpoint.shape_of(name) is None:
            return usual
        return loader.checkpoint.read(name, (len(usual),), _CPU, ("I64",)).tolist()

    def _seeded_factors(self) -> list[int]:
        """Odd numbers from SplitMix64, so small that no product with a token overflows."""
        bound = max((2**63 - 1) // self._at.config.vocab_size // 2, 1)
        factors = []
        for index in range(self._length):
            z = (self._seed + 10007 * self._number + 0x9E3779B97F4A7C15 * (index + 2)) % _WORD
            z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % _WORD
            z = (z ^ z >> 27) * 0x94D049BB133111EB % _WORD
            factors.append(2 * ((z ^ z >> 31) % bound) + 1)
        return factors


def _primes_from(start: int) -> Iterator[int]:
    return (n for n in count(max(start, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))
