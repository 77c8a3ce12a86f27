"""Spreads a model's layers over block tables, and allocates all of their caches.

With T block tables, up to T layers of one shape share each allocation, one layer from each table.
A block is then 1/T of the model's layers for `block_size` positions, whichever table has it. So
one pool serves all tables, and what a window frees can go to any other layer.

Layers of different shapes share an allocation only if it is overlaid. The smaller ones are then
bundled until they nearly equal the largest, and bundles are dealt out in place of layers.

T is the smallest count that frees nearly the most memory. Bundles may add up to an eighth of
padding. Layers with different windows all keep the largest. A drafter's layers keep every block,
because a draft model may fall far behind and must catch up.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

from paceline.messages import CacheGroup
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import AttentionSpec, LayerCache, SharedCache

_BUNDLE_EXCESS = 1.05  # over the largest layer: two with half its heads' size have twice its scales


class CacheLayout:
    def __init__(
        self,
        ops: Ops,
        specs: Sequence[AttentionSpec],
        windows: Sequence[int | None],
        num_tables: int,
        is_overlaid: bool = False,
    ) -> None:
        """`windows` has one for each layer, or None if the layer must keep all of its blocks."""
        self._ops, self.num_tables, self._is_overlaid = ops, num_tables, is_overlaid
        self._shapes = shapes = [_stored_shape(spec) for spec in specs]
        layer_bytes = [ops.cache_bytes_per_token(shape) for shape in shapes]
        # Layers without a window come first. Those with one may fill up the last of their tables.
        layers = sorted(range(len(specs)), key=lambda layer: windows[layer] is not None)
        by_shape: dict[AttentionSpec | None, list[list[int]]] = defaultdict(list)
        if is_overlaid:
            for _, alike in groupby(layers, key=lambda layer: windows[layer] is None):
                by_shape[None] += _bundled(alike, layer_bytes)
        else:
            for layer in layers:
                by_shape[shapes[layer]].append([layer])
        self._allocations: list[list[list[int]]] = []  # for each, by table, the bundle of layers
        sizes: list[int] = []
        padded = 0
        for bundles in by_shape.values():
            per_table = -(-len(bundles) // num_tables)
            self._allocations += [bundles[index::per_table] for index in range(per_table)]
            largest = max(sum(layer_bytes[layer] for layer in bundle) for bundle in bundles)
            sizes += [num_tables * largest] * per_table
            padded += largest * len(bundles)
        tables = (pair for bundles in self._allocations for pair in enumerate(bundles))
        self.num_full_tables = max((at + 1 for at, one in tables if not windows[one[0]]), default=0)
        self.padding_bytes = padded - sum(layer_bytes)  # for a token, in bundles that are not full
        self.token_bytes = sum(sizes) or num_tables  # of a position in every table; never 0
        self.largest_token_bytes = max(sizes, default=0)  # the share of that in one allocation

    def groups(self, num_full_tables: int, window: int) -> tuple[CacheGroup, ...]:
        """The arguments are the largest that any rank needs, as all ranks get the same blocks."""
        if not window:  # also for a model with no attention, whose blocks only name its prefixes
            return (CacheGroup(),)
        full = CacheGroup(None, num_full_tables)
        windowed = CacheGroup(window, self.num_tables - num_full_tables)
        return tuple(group for group in (full, windowed) if group.num_tables)

    def allocate(self, num_blocks: int, block_size: int) -> list[LayerCache]:
        """A cache for each layer, with room in all for `num_blocks` in every table."""
        count, ops, caches = num_blocks * self.num_tables, self._ops, {}
        for bundles in self._allocations:
            shapes = [[self._shapes[layer] for layer in bundle] for bundle in bundles]
            if self._is_overlaid:
                memory = ops.new_overlaid_caches(shapes, count, block_size)
            else:
                memory = [[ops.new_cache(shapes[0][0], count, block_size)]] * len(bundles)
            for table, bundle in enumerate(bundles):
                for layer, own in zip(bundle, memory[table], strict=True):
                    caches[layer] = own if self.num_tables == 1 else SharedCache(own, table)
        return [caches[layer] for layer in range(len(caches))]


def has_mixed_shapes(specs: Iterable[AttentionSpec]) -> bool:
    return len(set(map(_stored_shape, specs))) > 1


def _bundled(layers: Iterable[int], layer_bytes: Sequence[int]) -> list[list[int]]:
    """Sets of `layers` that each take about as much as the model's largest, or less."""
    bundles: list[list[int]] = []
    room = 0.0
    for layer in sorted(layers, key=lambda layer: -layer_bytes[layer]):
        if layer_bytes[layer] > room:
            bundles.append([])
            room = _BUNDLE_EXCESS * max(layer_bytes)
        bundles[-1].append(layer)
        room = 0 if layer_bytes[layer] == max(layer_bytes) else room - layer_bytes[layer]
    return bundles


def _stored_shape(spec: AttentionSpec) -> AttentionSpec:
    """The spec without what only concerns queries. Layers that agree in it can share memory."""
    heads = spec.num_kv_heads
    return AttentionSpec(
        heads, heads, spec.head_dim, 1.0, is_plain=spec.is_plain, is_latent=spec.is_latent
    )
