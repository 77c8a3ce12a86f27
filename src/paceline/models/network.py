"""`Network`: a whole model made of layers. It is declared from a config, and loaded later."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from paceline.models.layers.base import Forward, KvCache, Module, Scope, StateCache, Weight
from paceline.models.layers.weights import Linear
from paceline.models.loading.checkpoint import HEAD, Naming
from paceline.models.loading.formats import WeightFormat
from paceline.models.loading.loader import Loader
from paceline.models.loading.manifest import Manifest
from paceline.ops.recurrent import plan_states
from paceline.platforms.tensors import AttentionSpec, Batch, LayerCache, StateSpec
from paceline.state_plan import StateColumn


class Network(Module):
    """Its list of weights drives loading, reloading, LoRA's targets and its size estimate."""

    def __init__(self, at: Scope, naming: Naming) -> None:
        self.shard = at.shard
        # A checkpoint of the bare trunk, as `AutoModel` saves it, leaves out the root.
        rooted = {rf"^(?!{re.escape(at.name)}\.|{HEAD}\b)": f"{at.name}."}
        self.naming = replace(naming, renames={**naming.renames, **rooted})

    @cached_property
    def _caches(self) -> list[KvCache]:
        return self.find(KvCache)

    @cached_property
    def attention_specs(self) -> list[AttentionSpec]:
        return [cache.spec for cache in self._caches]

    @cached_property
    def _states(self) -> list[StateCache]:
        return self.find(StateCache)

    @property
    def state_specs(self) -> list[StateSpec]:
        return [cache.spec for cache in self._states]

    @property
    def size(self) -> int:
        """The number of elements in this rank's weights."""
        return sum(weight.size for weight in self.find(Weight))

    def least_bytes(self, weight_format: WeightFormat, float_bits: int) -> int:
        """What this rank's weights will take in memory."""
        weights = self.find(Weight)
        return int(sum(weight.least_bits(weight_format, float_bits) for weight in weights)) // 8

    def load(self, loader: Loader) -> None:
        """Read every weight. A later call reads them again, in place, so graphs stay valid."""
        self._ops = loader.ops
        self._group = loader.ops.shards if self.shard.place.num_shards > 1 else None
        checkpoint, loader = loader.checkpoint, replace(loader, transposed=self.naming.transposed)
        checkpoint.use_names(self.naming)
        checkpoint.pass_over(*(elsewhere := [f"{name}." for name in self._held_elsewhere()]))
        checkpoint.manifests.append(manifest := Manifest(loader, self.naming, elsewhere))
        # A quantized matrix's layout can depend on its values, so those are read at once.
        reads_late = checkpoint.reads_late and not loader.weight_format.kinds
        for weight in self.find(Weight):
            manifest.load(weight, checkpoint, is_blank=reads_late and type(weight) is Linear)
        if self.shard.place.shard == 0:  # the others would repeat its warning
            checkpoint.finish()

    def begin(self, batch: Batch | None = None, caches: Sequence[LayerCache] = ()) -> Forward:
        """Start a pass. One that attends has a batch, and a cache for each of `attention_specs`."""
        held = {} if batch is None else dict(zip(self._caches, caches, strict=True))
        step = Forward(self._ops, self._group, batch, held)
        if batch is not None and (memory := batch.states) is not None:
            step.states = dict(zip(self._states, memory.layers, strict=True))
            plan = self._ops.empty_like(batch.token_ids, batch.shape.num_seqs, len(StateColumn))
            tables = batch.tables.schedule, batch.tables.computed, memory.blocks, memory.committed
            step.state_plan = plan_states(self._ops, plan, *tables, tail=memory.tail)
        return step

    def _held_elsewhere(self) -> list[str]:
        """The modules that belong to the model, but not to this pipeline stage."""
        return []
