"""Spreads a model's layers over block tables, and allocates all of their caches.

With T block tables, up to T layers of one shape share each allocation, one layer from each table.
A block is then 1/T of the model's layers for `block_size` positions, whichever table has it. So
one pool serves all tables, and what a window frees can go to any other layer.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from paceline.messages import CacheGroup
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import AttentionSpec, LayerCache, SharedCache


class CacheLayout:
    def __init__(
        self,
        ops: Ops,
        specs: Sequence[AttentionSpec],
        windows: Sequence[int | None],
        num_tables: int,
    ) -> None:
        """`windows` has one for each layer, or None if the layer must keep all of its blocks."""
        self._ops, self.num_tables = ops, num_tables
        layers_by_shape = defaultdict(list)
        for layer in sorted(range(len(specs)), key=lambda layer: windows[layer] is not None):
            layers_by_shape[_stored_shape(specs[layer])].append(layer)
        self._allocations: list[AttentionSpec] = []
        self._places = [(0, 0)] * len(specs)  # each layer's table and allocation
        for shape, layers in layers_by_shape.items():
            per_table = -(-len(layers) // num_tables)
            for index, layer in enumerate(layers):
                self._places[layer] = index // per_table, len(self._allocations) + index % per_table
            self._allocations += [shape] * per_table
        # Layers without a window came first. Those with one may fill up the last of their tables.
        places = zip(self._places, windows, strict=True)
        self.num_full_tables = max((at[0] + 1 for at, window in places if not window), default=0)
        sizes = [num_tables * ops.cache_bytes_per_token(spec) for spec in self._allocations]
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
        count = num_blocks * self.num_tables
        memory = [self._ops.new_cache(spec, count, block_size) for spec in self._allocations]
        if self.num_tables == 1:
            return [memory[index] for _, index in self._places]
        return [SharedCache(memory[index], table) for table, index in self._places]


def _stored_shape(spec: AttentionSpec) -> AttentionSpec:
    """The spec without what only concerns queries. Layers that agree in it can share memory."""
    return replace(spec, num_heads=spec.num_kv_heads, scale=1.0, window=None, softcap=None)
