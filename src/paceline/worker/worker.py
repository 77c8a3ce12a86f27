"""Starts a model, or one rank's shard of it, on one device, and gives the device back."""

import logging
import time
import traceback
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from paceline.compat import trainers
from paceline.config import EngineArgs
from paceline.config.parallel import ALONE, Place
from paceline.console.loading_bar import loading_bar
from paceline.console.units import format_bytes
from paceline.exceptions import ConfigError, EngineDeadError
from paceline.messages import AdapterSpec, EngineInfo, TokenMask
from paceline.models.decoder import Decoder
from paceline.models.loading.checkpoint import Checkpoint, open_checkpoint
from paceline.models.towers.base import Tower
from paceline.ops import Op, keep_columns, running_plainly
from paceline.platforms.collectives import Ranks
from paceline.platforms.fixed_shapes import FixedShapeOps
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Tensor
from paceline.process.heap import trim_heap
from paceline.worker import placement, rpc
from paceline.worker.adapters import Adapters
from paceline.worker.cross_attention import audio_limits
from paceline.worker.dummy_steps import DummySteps
from paceline.worker.factory import LoadedModel, Recipe, RunnerFactory, find_for
from paceline.worker.footprint import Footprint
from paceline.worker.graphs import drop_graphs
from paceline.worker.media import TowerFeed, attach_tower
from paceline.worker.memory import CachePlanner
from paceline.worker.offload.identity import Identity
from paceline.worker.offload.store import check_folder
from paceline.worker.offload.tiers import Tiers
from paceline.worker.outputs import SentOutput
from paceline.worker.protocol import Feedback, Outcomes, PendingResult, StepPlan, Transfers
from paceline.worker.runner import Runner
from paceline.worker.setup import Setup, resolve_setup
from paceline.worker.weights import WeightKeeper, check_transfer

logger = logging.getLogger(__name__)


class Worker(trainers.WorkerShapes):
    """Alone, it is also the executor. `collective_rpc` can call its public methods."""

    info: EngineInfo
    weight_keeper: WeightKeeper

    def __init__(self, args: EngineArgs, place: Place = ALONE) -> None:
        started = time.monotonic()
        self.place = place
        self.ranks: Ranks | None = None
        self._ops: Ops | None = None
        self._runner: Runner | None = None
        self._adapters: Adapters | None = None
        self._footprint: Footprint | None = None
        self._tiers: Tiers | None = None
        self._identity: Identity | None = None  # only with a store
        try:
            self._start(args)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the weights
            self._release_device()  # not the ranks: that could wait for those that carry on
            if isinstance(error, torch.OutOfMemoryError) and self._footprint is not None:
                raise ConfigError(self._footprint.explain(error)) from None
            raise
        _log_start(args.model, self.info, place, time.monotonic() - started)
        if self._tiers is not None:
            logger.info("The cache is offloaded to %s.", self._tiers.describe())

    def _start(self, args: EngineArgs) -> None:
        # Everything that can be refused is refused before the weights are fetched.
        place = self.place
        config, pooling, found = find_for(args, place)
        recipe = Recipe(
            args, config, found, pooling, None if place.is_last_stage else self._send_on
        )
        placement.check_split(args, found.network, place)
        platform = placement.open_platform(args, place)
        args = placement.share_machine(args, platform, place)
        setup = resolve_setup(args, config, found, pooling, platform)
        if args.kv_store is not None:
            check_folder(args.kv_store)
        if place.num_ranks > 1:
            self.ranks = placement.join_ranks(args, setup, place)
        if args.kv_store is not None and not setup.limits.whole_prompts:
            self._identity = Identity(args, config)
        checkpoint = open_checkpoint(config, args)
        dtype = setup.resolve_dtype(args, config, checkpoint.dtype, pooling)
        tower = attach_tower(args, config, None if pooling else found.network, setup, checkpoint)

        trim_heap()  # the host's memory is measured from here on, and freed buffers must not count
        self._ops = ops = platform.create_ops(getattr(torch, dtype), args)
        check_transfer(args, ops)
        self._footprint = Footprint(args, found, dtype, ops)
        self._footprint.require_room()
        needed = found.network.find(Op) if found.network else []
        self._plain_ops = running_plainly(
            needed + [keep_columns] * args.enable_lora, ops, args.deterministic
        )
        if self.ranks is not None:
            most_tokens = setup.limits.largest_step(setup.warm_up_sizes)
            network = found.network
            width = (
                network.stream_width if isinstance(network, Decoder) else config.size("hidden_size")
            )
            self.ranks.attach(ops, most_tokens, width)
        before = ops.memory_usage().used
        checkpoint.reads_late = ops.compiles_in_background and not checkpoint.is_random
        with ops.reading_files() as checkpoint.file_reader:
            with loading_bar("Loading the weights", checkpoint.share_read, shown=place.rank == 0):
                loaded = recipe.load(ops, checkpoint, dtype, setup.limits, setup.graph_sizes)
            trim_heap()
            self._weight_bytes = ops.memory_usage().used - before
            setup.backend.require_fit([*loaded.model.attention_specs, *loaded.drafter_specs])
            self._adapters = loaded.adapters
            label = "Loading and warming up" if checkpoint.reads_late else "Warming up"
            with loading_bar(label, shown=place.rank == 0):
                self._start_runner(ops, args, setup, loaded, dtype, tower, checkpoint)
        floats, context = getattr(torch, dtype), self.info.max_model_len
        self.weight_keeper = WeightKeeper(args, config, place, ops, floats, checkpoint.manifests)
        self.rank, self.device = place.rank, ops.load_device
        self.local_rank = self.device.index or place.device or 0
        self.model_runner = trainers.ModelRunner(trainers.Model(self.weight_keeper.load_weights))
        self.model_config = trainers.ModelConfig(args.model, floats, context)

    def _start_runner(
        self,
        ops: Ops,
        args: EngineArgs,
        setup: Setup,
        loaded: LoadedModel,
        dtype: str,
        tower: Tower | str,
        checkpoint: Checkpoint,
    ) -> None:
        """Compile the kernels, do the profile run, and give the cache the memory that is left."""
        limits, vocab_size = setup.limits, loaded.recipe.vocab_size
        specs = loaded.model.attention_specs, loaded.drafter_specs
        states = loaded.state_specs
        cache = CachePlanner(args, limits, ops, setup.platform, *specs, self.ranks, states)
        media, why_no_media = None, ""
        if isinstance(tower, str):
            why_no_media = tower
        else:
            most_tokens = limits.largest_step(setup.warm_up_sizes)
            media = TowerFeed(ops, loaded.model, tower, limits, most_tokens)
        if args.offloads and not limits.whole_prompts:  # or else there are no prefixes to keep
            self._tiers = Tiers(args, ops, cache, self.ranks)
        factory = RunnerFactory(ops, loaded, limits, cache, media)
        with checkpoint.reading_late(ops.thread_initializer()):
            for runner in factory.for_dummy_steps():  # the last takes the most memory
                steps = DummySteps(runner, limits, args, vocab_size)
                ops.warm_up(partial(steps.run_every_size, setup.warm_up_sizes))
        size, fitted = cache.fit(steps.run_largest)
        self._runner = factory.for_serving(size, setup.graph_sizes)
        if isinstance(ops, FixedShapeOps):
            steps = DummySteps(self._runner, limits, args, vocab_size)
            ops.compile_ahead(partial(steps.run_every_bucket, ops))
        taken = media.limits(size.num_blocks, fitted, cache.groups) if media else None
        self.info = EngineInfo(
            platform=setup.platform.name,
            device=setup.platform.describe(),
            uses_host=setup.platform.device_count() is None,
            dtype=dtype,
            max_model_len=fitted.max_model_len,
            max_num_seqs=fitted.max_num_seqs,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            num_replicas=self.place.num_replicas,
            block_size=limits.block_size,
            num_blocks=size.num_blocks,
            kv_cache_bytes=cache.bytes_of(size),
            cache_groups=cache.groups,
            num_state_blocks=size.num_state_blocks,
            host_blocks=self._tiers.host_blocks if self._tiers else (),
            has_store=self._identity is not None,
            num_adapter_slots=args.max_loras if args.enable_lora else 0,
            whole_prompts=limits.whole_prompts,
            weight_bytes=self._weight_bytes,
            attention_backend=setup.backend.name,
            cudagraph_mode=setup.graph_mode.name,
            plain_ops=self._plain_ops,
            media=audio_limits(size, fitted) if size.num_pages else taken,
            why_no_media=why_no_media,
        )
        if self._tiers is not None:
            layout = self._tiers.attach(factory.pools)
            if self._identity is not None:
                self._tiers.open_store(self._identity.digest(self.info, self.place, layout))

    def forward(self, plan: StepPlan) -> None:
        runner = self._open_runner()
        if plan.transfers is not None:
            self.start_transfers(plan.transfers)
        if self.ranks is not None and self.place.stage > 0:
            self.ranks.receive(sum(plan.counts))
        runner.forward(plan)

    def feed_back(self, feedback: list[Feedback]) -> None:
        if feedback and isinstance(output := self._open_runner().output, SentOutput):
            output.feed_back(feedback)

    def sample(self, masks: dict[int, TokenMask] | None = None) -> PendingResult:
        return self._open_runner().sample(masks)

    def start_transfers(self, transfers: Transfers) -> None:
        self._open_tiers().start(transfers)

    def take_outcomes(self) -> Outcomes:
        return self._open_tiers().take_outcomes()

    def load_adapter(self, slot: int | None, adapter: AdapterSpec, replica: int = 0) -> None:
        assert self._adapters is not None
        self._adapters.load(adapter, slot)

    def report(self) -> dict[str, int]:
        """Its place, and the memory that its weights were seen to take and its cache may take."""
        return {
            "rank": self.place.rank,
            "replica": self.place.replica,
            "stage": self.place.stage,
            "shard": self.place.shard,
            "weight_bytes": self._weight_bytes,
            "kv_cache_bytes": self.info.kv_cache_bytes,
        }

    def collective_rpc(
        self,
        method: rpc.Method,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        self._open_runner()
        return [rpc.bind(self, method)(*args, **(kwargs or {}))]

    def has_hashed_files(self) -> bool:
        """Whether the weight files are still those that the store's keys name."""
        return self._identity is not None and self._identity.has_same_files()

    def finish_offloading(self) -> None:
        """Wait until no copy reads or writes the cache."""
        if self._tiers is not None:
            self._tiers.synchronize()

    def check_health(self) -> None:
        self._open_runner()

    def clear(self) -> None:
        self._open_runner().clear()

    def shutdown(self) -> None:
        ranks, self.ranks = self.ranks, None
        try:
            self._release_device()
        finally:
            if ranks is not None:
                ranks.close()

    def _release_device(self) -> None:
        ops, tiers, self._ops, self._tiers = self._ops, self._tiers, None, None
        if self._identity is not None:
            self._identity.cancel()
        if ops is not None:
            try:
                if tiers is not None:
                    tiers.close()
                ops.synchronize()
            finally:
                if hasattr(self, "weight_keeper"):
                    self.weight_keeper.close()
                drop_graphs(ops)
                self._runner = self._adapters = ops.stage_inputs = None  # caches and weights
                ops.close()

    def _send_on(self, hidden: Tensor, count: int) -> None:
        assert self.ranks is not None
        self.ranks.send_on(hidden, count)

    def _open_tiers(self) -> Tiers:
        self._open_runner()
        assert self._tiers is not None
        return self._tiers

    def _open_runner(self) -> Runner:
        if self._runner is None:
            raise EngineDeadError("The engine has been shut down. Start a new one.")
        return self._runner


def _log_start(model: str, info: EngineInfo, place: Place, seconds: float) -> None:
    split = f" Pipeline stages: {place.num_stages}. Ranks in each: {place.num_shards}."
    if place.num_replicas > 1:
        split = f" Replicas that share the experts: {place.num_replicas}, each with such a cache."
    logger.info(
        "Loaded %s (%s) on %s in %.1f s. Context: %d tokens. KV cache: %d tokens, up to %s. "
        "Attention: %s. Graphs: %s.%s",
        model,
        info.dtype,
        info.device,
        seconds,
        info.max_model_len,
        info.num_blocks * info.block_size,
        format_bytes(info.kv_cache_bytes) + (" a rank" if place.num_ranks > 1 else ""),
        info.attention_backend,
        info.cudagraph_mode,
        split if place.num_ranks > 1 else "",
    )
    if info.num_state_blocks:
        logger.info(
            "The cache includes %d recurrent states, for up to %d running sequences.",
            info.num_state_blocks,
            info.max_num_seqs,
        )
    if info.why_no_media:
        logger.info("This engine takes no images. %s", info.why_no_media)
    if info.plain_ops:
        names = ", ".join(info.plain_ops)
        logger.info("These ops have no kernel here, and run in plain PyTorch: %s.", names)
