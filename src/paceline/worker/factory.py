"""Loads a model with its adapters and its drafter, and puts runners together from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from paceline.config import EngineArgs, ModelConfig
from paceline.config.drafter import read_speculation
from paceline.config.parallel import Place
from paceline.config.pooling import Pooling, read_pooling
from paceline.exceptions import ConfigError
from paceline.models import FoundModel, find_model
from paceline.models.families.whisper import Whisper
from paceline.models.interface import Model
from paceline.models.loading.checkpoint import Checkpoint
from paceline.models.lora.adapted import AdaptedDecoder
from paceline.models.pooling import find_pooling_model
from paceline.platforms.base import GraphSizes
from paceline.platforms.ops import Ops, Region
from paceline.platforms.tensors import AttentionSpec, BatchShape, LayerCache, StateSpec, Tensor
from paceline.sampling.custom import load_processor_classes
from paceline.sampling.sampler import Sampler
from paceline.speculation.loading import Drafter, Target, find_drafter
from paceline.speculation.proposer import Context, Pass
from paceline.speculation.speculator import Speculator
from paceline.worker.adapters import Adapters
from paceline.worker.cross_attention import AudioFeed
from paceline.worker.graphs import GraphDispatcher
from paceline.worker.media import TowerFeed
from paceline.worker.memory import CachePlanner, CacheSize, Limits
from paceline.worker.outputs import PooledOutput, SampledOutput, Send, SentOutput, TokenOutput
from paceline.worker.placement import choose_shard
from paceline.worker.rows import RowWriter
from paceline.worker.runner import MediaFeed, Output, Runner


def find_for(args: EngineArgs, place: Place) -> tuple[ModelConfig, Pooling | None, FoundModel[Any]]:
    """The model that the options name, as one rank holds it. This reads no weights."""
    config = ModelConfig.load(args)
    pooling = read_pooling(args, config)
    shard = choose_shard(args, pooling, place)
    if pooling is None:
        return config, None, find_model(config, args, shard)
    return config, pooling, find_pooling_model(config, args, pooling, shard)


class Recipe:
    """What one worker will run. Making it refuses what cannot run, and reads no weights."""

    def __init__(
        self,
        args: EngineArgs,
        config: ModelConfig,
        found: FoundModel[Any],
        pooling: Pooling | None = None,
        send: Send | None = None,
    ) -> None:
        """A pipeline stage before the last has `send`, and a model that pools has `pooling`."""
        if pooling is not None and args.speculates:
            raise ConfigError(
                f"{args.model} gives embeddings or scores, so it has no tokens to speculate on. "
                "Leave out speculative_config."
            )
        self.args, self.vocab_size, self.pooling, self.send = args, config.vocab_size, pooling, send
        self.found, self._load_drafter = found, None
        self.samples = pooling is None and send is None
        self.processors = load_processor_classes((self.samples and args.logits_processors) or [])
        if self.samples and (speculation := read_speculation(args)) is not None:
            self._load_drafter = find_drafter(speculation, config, found)

    def load(
        self, ops: Ops, checkpoint: Checkpoint, dtype: str, limits: Limits, sizes: GraphSizes
    ) -> "LoadedModel":
        with ops.holding(Region.WEIGHTS):
            model = self.found.load(ops, checkpoint, dtype, limits.max_model_len)
        adapters = drafter = None
        with ops.holding(Region.HELPERS):
            if self.args.enable_lora and self.pooling is None:
                adapters = Adapters(ops, model, self.args, limits, sizes, dtype)
            if self._load_drafter is not None:
                budget, padded = limits.max_num_batched_tokens, limits.largest_step(sizes)
                target = Target(ops, model, dtype, limits.max_model_len, budget, padded, checkpoint)
                drafter = self._load_drafter(target)
        return LoadedModel(self, model, adapters, drafter)


@dataclass(frozen=True)
class LoadedModel:
    recipe: Recipe
    model: Any  # a `PoolingModel` if the recipe pools, and otherwise a `Model`
    adapters: Adapters | None
    drafter: Drafter | None

    @property
    def state_specs(self) -> Sequence[StateSpec]:
        network = self.recipe.found.network
        return network.state_specs if network else ()

    @property
    def drafter_specs(self) -> Sequence[AttentionSpec]:
        return self.drafter.attention_specs if self.drafter else ()


class RunnerFactory:
    """Holds what must exist before the profile run, so that its memory is counted."""

    def __init__(
        self,
        ops: Ops,
        loaded: LoadedModel,
        limits: Limits,
        cache: CachePlanner,
        media: TowerFeed | None = None,
    ) -> None:
        self._ops, self._loaded, self._layout, recipe = ops, loaded, cache.layout, loaded.recipe
        self._states, self._media = cache.states, media
        self._step_tokens = limits.max_num_batched_tokens
        self._adapted = loaded.adapters.model if loaded.adapters else None
        windows = tuple(group.window for group in cache.groups for _ in range(group.num_tables))
        self._rows = RowWriter(
            ops, limits.max_num_seqs, limits.max_model_len, limits.block_size, windows
        )
        self._new_sampler = partial(Sampler, ops, self._rows.tables, recipe.vocab_size, recipe.args)
        self._sampler = self._new_sampler(recipe.processors)

    def for_serving(self, size: CacheSize, sizes: GraphSizes) -> Runner:
        model, send = self._loaded.model, self._loaded.recipe.send
        return self._runner(model, self._adapted, size, sizes, self._sampler, send, Region.CACHE)

    def for_dummy_steps(self) -> list[Runner]:
        """One without adapters and, last, one that always applies them, over a tiny cache.

        They record no graph and run no user's logits processor. They send nothing to the next
        stage, so that all stages can warm up at once.
        """
        tiny = CacheSize(num_blocks=1, num_state_blocks=1)
        return [
            self._runner(model, None, tiny, GraphSizes(), self._new_sampler([]), None)
            for model in (self._loaded.model, self._adapted)
            if model is not None
        ]

    def _runner(
        self,
        model: Model,
        adapted: AdaptedDecoder | None,
        size: CacheSize,
        sizes: GraphSizes,
        sampler: Sampler,
        send: Send | None,
        region: Region | None = None,
    ) -> Runner:
        ops, rows, recipe = self._ops, self._rows, self._loaded.recipe
        num_blocks = size.num_blocks + size.num_pages
        with ops.holding(region):
            caches = self._layout.allocate(num_blocks, rows.tables.block_size)
            states = self._states.allocate(size.num_state_blocks, rows.num_rows)
        # Of the last runner, which is the one that serves: each pool's tensors and blocks.
        self.pools: list[tuple[Any, int]] = [
            (caches, num_blocks * self._layout.num_tables),
            (states and (states.layers, states.committed), size.num_state_blocks),
        ]
        num_layers = len(model.attention_specs)  # the drafter's come after these
        output: Output
        if recipe.samples:
            output = SampledOutput(ops, sampler, self._speculator(caches, num_layers, sizes))
        elif recipe.pooling is not None and recipe.pooling.is_per_token:
            output = TokenOutput(ops, self._loaded.model)
        elif recipe.pooling is not None:
            output = PooledOutput(ops, self._loaded.model, recipe.pooling, rows.num_rows)
        else:
            output = SentOutput(ops, rows.tables, rows.num_rows, send)
        media: MediaFeed | None = self._media
        if isinstance(model, Whisper):
            first_page = size.num_blocks if size.num_pages else 0  # dummy steps share one block
            media = AudioFeed(ops, model, rows.tables, caches, first_page, self._step_tokens)
        return Runner(ops, model, rows, caches[:num_layers], sizes, output, adapted, states, media)

    def _speculator(
        self, caches: list[LayerCache], num_layers: int, sizes: GraphSizes
    ) -> Speculator | None:
        ops, rows, drafter = self._ops, self._rows, self._loaded.drafter
        if drafter is None:
            return None

        def record(run: Callable[[BatchShape], Tensor]) -> Pass:
            return GraphDispatcher(ops, sizes, rows.num_rows, run).run

        own, target_caches = caches[num_layers:], caches[:num_layers]
        context = Context(ops, rows.tables, rows.num_rows, own, record, target_caches)
        return Speculator(context, drafter.make_proposer(context))
