"""The parts of sparse attention: caches of entries, indexers, and attention to what they choose.

`ops/sparse.py` says what an entry is. Every rank holds a whole indexer, and so chooses alike.

The inputs to pooling have a windowed cache of their own. Chunks, prefix hits and rollbacks find
them there, so no recurrent state is needed.
"""

from typing import Any, Literal

from paceline.models.layers.base import Forward, KvCache, Module, Scope
from paceline.models.layers.rotary import RotaryTable, read_rotary
from paceline.models.layers.weights import Floats, Linear, Norm, from_stream, unsplit
from paceline.ops import sparse
from paceline.platforms.tensors import Batch, Tensor, plain_spec, select_table

_LARGEST_RATIO = 256  # the largest block


def read_ratio(at: Scope, field: str, default: int | None = None) -> int:
    """How many positions an entry stands for."""
    if _LARGEST_RATIO % (ratio := at.config.size(field, default)):
        raise at.config.bad_field(field, ratio, f"a power of two, up to {_LARGEST_RATIO}")
    return ratio


def token_rows(step: Forward) -> Tensor:
    """int32 [T], found once in a pass. A layer that asks for them lists the op `find_rows`."""
    if step.token_rows is None:
        batch = step.batch
        assert batch is not None
        rows = step.ops.empty_like(batch.token_ids, batch.shape.num_tokens)
        schedule, count = batch.tables.schedule, batch.shape.num_seqs
        step.token_rows = sparse.find_rows(step.ops, rows, schedule, num_seqs=count)
    return step.token_rows


class HeadRotation(Module):
    """An RMS norm and a rotation, each optional, for heads that lie side by side."""

    def __init__(
        self,
        at: Scope,
        dim: int,
        norm: Norm | None = None,
        *,
        rotary_of: int | None = None,
        interleaved: bool = False,
        trailing: bool = False,
    ) -> None:
        """It rotates as many dimensions as the config does of a head of size `rotary_of`."""
        self.dim, self.norm, self.op, self.rotary, count = dim, norm, sparse.rotate_heads, None, 0
        if rotary_of is not None:
            rotary, rope = read_rotary(at.config, rotary_of, may_be_partial=True), at.config.rope
            if rotary.order is not None:
                raise rope.bad_field("rope_type", rope.get("rope_type"), "another type here")
            if (count := 2 * len(rotary.frequencies)) > dim:
                expected = f"small enough that at most an indexer's {dim} dimensions rotate"
                share = rope.get("partial_rotary_factor", 1)
                raise rope.bad_field("partial_rotary_factor", share, expected)
            self.rotary = RotaryTable(rotary)
        first = dim - count if trailing else 0
        self._settings = {"dim": dim, "first_rotated": first, "interleaved": interleaved}

    def __call__(
        self, x: Tensor, step: Forward, heads: int, start: int = 0, backwards: bool = False
    ) -> Tensor:
        """In place, from column `start`."""
        assert step.batch is not None
        tensors, settings = self.arguments()
        settings |= {"start": start, "heads": heads, "backwards": backwards}
        return self.op(step.ops, x, step.batch.positions, *tensors, **settings)

    def arguments(self) -> tuple[tuple[Tensor, Tensor], dict[str, Any]]:
        """As the ops take them."""
        gain, eps = (self.norm.packed.weight, self.norm.packed.eps) if self.norm else (None, None)
        return (gain, self.rotary.packed if self.rotary else None), self._settings | {"eps": eps}


class EntryCache(Module):
    """`width` values for each `ratio` positions. With a `window`, older ones may be freed."""

    def __init__(self, width: int, *, ratio: int = 1, window: int | None = None) -> None:
        self.width, self.ratio = width, ratio
        self.claim = KvCache(plain_spec(-(-width // ratio), window))
        self.ops = [sparse.find_rows, sparse.store_entries]

    def store(self, x: Tensor, step: Forward, start: int = 0) -> None:
        """Takes the step's tokens, from column `start` of `x`."""
        memory, batch = self._select(step)
        sparse.store_entries(step.ops, memory, x, batch.slots, start=start)

    def view(self, step: Forward) -> tuple[Tensor, Tensor]:
        """The cache, and its block table."""
        memory, batch = self._select(step)
        return memory, batch.tables.blocks

    def _select(self, step: Forward) -> tuple[Tensor, Batch]:
        assert step.batch is not None
        return select_table(step.caches[self.claim], step.batch)


class PooledCache(EntryCache):
    """Entries that `pool_entries` makes of several tokens. A window keeps the latest of those."""

    def __init__(
        self,
        rotation: HeadRotation,
        ratio: int,
        bias: Scope | None = None,
        overlaps: bool = False,
    ) -> None:
        """With the tensor `bias`, tokens have gates."""
        super().__init__(rotation.dim, ratio=ratio)
        series = rotation.dim * (1 + overlaps)
        self.inputs = EntryCache(series * (2 if bias else 1), window=ratio * (1 + overlaps))
        self.bias = Floats(bias, ratio, series) if bias else None
        self.rotation, self.op, self._overlaps = rotation, sparse.pool_entries, overlaps

    def store(self, x: Tensor, step: Forward, start: int = 0) -> None:
        self.inputs.store(x, step, start)
        (memory, batch), (vectors, settings) = self._select(step), self.rotation.arguments()
        self.op(
            step.ops,
            *(memory, batch.slots, *self.inputs.view(step), batch.positions, token_rows(step)),
            *(self.bias.packed if self.bias else None, *vectors),
            **settings,
            ratio=self.ratio,
            overlaps=self._overlaps,
        )


class Indexer(Module):
    """Scores the entries of its cache, and chooses the best `budget` for each token."""

    def __init__(self, keys: EntryCache, heads: int, budget: int) -> None:
        self.keys, self.heads, self.budget, self.op = keys, heads, budget, sparse.choose_entries

    def choose(
        self, step: Forward, queries: Tensor, weights: Tensor | None = None, first_weight: int = 0
    ) -> Tensor:
        """int32 [T, budget], as from `choose_entries`. The step's keys must have been stored."""
        batch = step.batch
        assert batch is not None
        chosen = step.ops.empty_like(batch.token_ids, batch.shape.num_tokens, self.budget)
        return self.op(
            step.ops,
            *(chosen, queries, weights, *self.keys.view(step), batch.positions, token_rows(step)),
            heads=self.heads,
            dim=self.keys.width,
            ratio=self.keys.ratio,
            first_query=0,
            first_weight=first_weight,
        )


class LightningIndexer(Indexer):
    """DeepSeek V3.2's, which chooses positions for latent attention."""

    def __init__(
        self,
        at: Scope,
        norm: Norm | None,
        rotary: Literal["interleaved", "halves"] | None,
        pool: int | None = None,
    ) -> None:
        """With `pool`, it scores runs of so many positions, and the last run is always chosen."""
        config = at.config
        heads, dim = config.size("index_n_heads"), config.size("index_head_dim")
        if (count := config.size("index_topk")) % (run := pool or 1):
            raise config.bad_field("index_topk", count, f"a multiple of {run}")
        self.top_k, self.norm = count + run - 1, norm
        turned = config.size("qk_rope_head_dim") if rotary else None
        rotation = HeadRotation(at, dim, rotary_of=turned, interleaved=rotary == "interleaved")
        self.rotation = rotation if rotary else None
        keys, sizes = EntryCache(dim), {"wk": dim}
        if pool is not None:
            keys = PooledCache(HeadRotation(at, dim), pool, at / "index_kpool_compress_ape")
            sizes["index_kpool_compress_gate"] = dim
        super().__init__(keys, heads, count // run)
        self.query = unsplit(at / "wq_b", heads * dim, config.size("q_lora_rank"))
        self.key = whole_projections(at, sizes | {"weights_proj": heads})
        self.key_norm = Norm(at / "k_norm", dim, eps=1e-6, centers=True)
        self.list_positions = sparse.list_positions if run > 1 else None

    def __call__(self, x: Tensor, query_latent: Tensor, step: Forward) -> Tensor:
        """int32 [T, top_k]: ascending positions, and then -1. `query_latent` is already normed."""
        ops, q = step.ops, self.query(query_latent, step)
        k = ops.normalize(self.key(x, step, self.norm), self.key_norm.packed)
        if self.rotation is not None:
            q, k = self.rotation(q, step, self.heads), self.rotation(k, step, 1)
        self.keys.store(k, step)
        chosen = self.choose(step, q, k, first_weight=k.shape[1] - self.heads)
        if self.list_positions is None:
            return chosen
        assert step.batch is not None
        listed = ops.empty_like(chosen, chosen.shape[0], self.top_k)
        return self.list_positions(ops, listed, chosen, step.batch.positions, run=self.keys.ratio)


class EntryAttention(Module):
    """Attention to the entries of `cache` that an indexer chose, and to a window of `near`."""

    def __init__(
        self,
        heads: int,
        dim: int,
        cache: EntryCache | None,
        *,
        kv_heads: int | None = None,
        run: int = 1,
        near: EntryCache | None = None,
        sinks: Floats | None = None,
    ) -> None:
        """An entry has the keys and then the values of `kv_heads`; with none, one that is both."""
        self.cache, self.near, self.sinks, self.op = cache, near, sinks, sparse.attend_entries
        self._width = heads * dim
        self._settings = {
            "heads": heads,
            "kv_heads": kv_heads or 1,
            "key_dim": dim,
            "first_value": (kv_heads or 0) * dim,
            "scale": dim**-0.5,
            "ratio": cache.ratio if cache else 1,
            "run": run,
            "window": near.claim.spec.window if near else 0,
        }

    def __call__(self, queries: Tensor, chosen: Tensor | None, step: Forward) -> Tensor:
        assert step.batch is not None
        far, near = (one.view(step) if one else (None, None) for one in (self.cache, self.near))
        out = step.ops.empty_like(queries, queries.shape[0], self._width)
        others = step.batch.positions, token_rows(step), self.sinks.packed if self.sinks else None
        return self.op(step.ops, out, queries, chosen, *far, *near, *others, **self._settings)


def whole_projections(at: Scope, sizes: dict[str, int]) -> Linear:
    """Modules that read the stream, as one product of which every rank holds all."""
    return from_stream(at, tuple(sizes), [(size, range(size)) for size in sizes.values()], False)
