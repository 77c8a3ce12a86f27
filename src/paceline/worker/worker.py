"""Starts a model on one device, and gives the device back."""

import logging
import time
from functools import partial

import torch

from paceline.config import EngineArgs, ModelConfig
from paceline.config.pooling import read_pooling
from paceline.exceptions import ConfigError, EngineDeadError
from paceline.messages import AdapterSpec, EngineInfo, TokenMask
from paceline.models.checkpoint import open_checkpoint
from paceline.models.formats import choose_format
from paceline.platforms import select_platform
from paceline.platforms.ops import Ops
from paceline.worker.adapters import Adapters
from paceline.worker.memory import format_bytes, plan_cache
from paceline.worker.pooling import PoolingRunner
from paceline.worker.protocol import PendingResult, StepPlan
from paceline.worker.rehearsal import Rehearsal
from paceline.worker.roles import GeneratingRole, PoolingRole
from paceline.worker.runner import Runner
from paceline.worker.setup import resolve_setup

logger = logging.getLogger(__name__)


class Worker:
    info: EngineInfo

    def __init__(self, args: EngineArgs) -> None:
        started = time.monotonic()
        self._ops: Ops | None = None
        self._runner: Runner | PoolingRunner | None = None
        self._adapters: Adapters | None = None
        try:
            self._start(args)
        except torch.OutOfMemoryError as error:
            reason = str(error).split(" If reserved")[0]
        except BaseException:
            self.shutdown()
            raise
        else:
            _log_start(args.model, self.info, time.monotonic() - started)
            return
        self.shutdown()  # outside the handler, whose traceback holds the weights
        raise ConfigError(
            f"{args.model} does not fit in the device's memory. Free some, lower "
            f"gpu_memory_utilization or max_num_batched_tokens, or use a smaller model. {reason}"
        )

    def _start(self, args: EngineArgs) -> None:
        # Everything that can be refused is refused before the weights are fetched.
        config = ModelConfig.load(args)
        weight_format = choose_format(config, args)
        pooling = read_pooling(args, config)
        role = (
            GeneratingRole(config, args, weight_format)
            if pooling is None
            else PoolingRole(config, args, weight_format, pooling)
        )
        platform = select_platform(args.platform)
        setup = resolve_setup(args, config, weight_format, pooling, platform)
        limits = setup.limits
        checkpoint = open_checkpoint(config, args)
        dtype = setup.resolve_dtype(args, checkpoint.dtype, pooling)

        self._ops = ops = platform.create_ops(getattr(torch, dtype), args)
        loaded = role.load(ops, checkpoint, dtype, limits, setup.graph_sizes)
        self._adapters = loaded.adapters
        for runner in loaded.rehearsal_runners:
            rehearsal = Rehearsal(runner, limits, args, config.vocab_size)
            ops.warm_up(partial(rehearsal.run_every_size, setup.warm_up_sizes))
        token_bytes = sum(map(ops.cache_bytes_per_token, loaded.attention_specs))
        num_blocks, max_model_len = plan_cache(
            args, limits, ops, token_bytes, rehearsal.run_largest
        )
        self._runner = loaded.make_runner(num_blocks)
        self.info = EngineInfo(
            platform=platform.name,
            device=platform.describe(),
            dtype=dtype,
            max_model_len=max_model_len,
            max_num_seqs=limits.max_num_seqs,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            block_size=limits.block_size,
            num_blocks=num_blocks,
            kv_cache_bytes=num_blocks * limits.block_size * token_bytes,
            num_adapter_slots=args.max_loras if args.enable_lora else 0,
            whole_prompts=limits.whole_prompts,
        )

    def forward(self, plan: StepPlan) -> None:
        self._open_runner().forward(plan)

    def sample(self, masks: dict[int, TokenMask] | None = None) -> PendingResult:
        return self._open_runner().sample(masks)

    def load_adapter(self, slot: int | None, adapter: AdapterSpec) -> None:
        assert self._adapters is not None
        self._adapters.load(adapter, slot)

    def clear(self) -> None:
        self._open_runner().clear()

    def shutdown(self) -> None:
        ops, self._ops = self._ops, None
        if ops is not None:
            try:
                ops.synchronize()
            finally:
                self._runner = self._adapters = None  # graphs, caches and weights
                ops.close()

    def _open_runner(self) -> Runner | PoolingRunner:
        if self._runner is None:
            raise EngineDeadError("The engine has been shut down. Start a new one.")
        return self._runner


def _log_start(model: str, info: EngineInfo, seconds: float) -> None:
    logger.info(
        "Loaded %s (%s) on %s in %.1f s. Context: %d tokens. KV cache: %d tokens, up to %s.",
        model,
        info.dtype,
        info.device,
        seconds,
        info.max_model_len,
        info.num_blocks * info.block_size,
        format_bytes(info.kv_cache_bytes),
    )
