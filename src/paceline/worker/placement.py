"""Settles a worker's place among the ranks: its device, its shard and its share of the machine."""

import logging
import os
from dataclasses import replace

import torch

from paceline.config import EngineArgs
from paceline.config.drafter import read_speculation
from paceline.config.parallel import Place
from paceline.config.pooling import Pooling
from paceline.exceptions import ConfigError
from paceline.models.decoder import Decoder
from paceline.models.layers import Experts
from paceline.models.loading.shard import Shard
from paceline.models.network import Network
from paceline.platforms import Platform, select_platform
from paceline.platforms.collectives import Ranks
from paceline.process.host import usable_cores
from paceline.worker.setup import Setup

logger = logging.getLogger(__name__)


def choose_shard(args: EngineArgs, pooling: Pooling | None, place: Place) -> Shard:
    """Refuses the options that cannot be split in this way."""
    if place.num_stages > 1 and pooling is not None:
        raise ConfigError(
            "A pooling model cannot be pipelined. Use tensor_parallel_size or data_parallel_size."
        )
    if place.num_replicas > 1 and pooling is not None:
        raise ConfigError(
            "A pooling model's replicas cannot share experts. Leave out enable_expert_parallel."
        )
    if place.num_stages > 1 and (spec := read_speculation(args)) and spec.reads_states:
        raise ConfigError(
            f"Speculation by {spec.method} reads layers on other pipeline stages. "
            "Use tensor_parallel_size, or the method ngram or draft_model."
        )
    return Shard(place, args.enable_expert_parallel, args.all2all_backend)


def check_split(args: EngineArgs, network: Network | None, place: Place) -> None:
    """Refuses a model that cannot be split. A decoder's layers have checked their own sizes."""
    if place.num_ranks > 1 and not isinstance(network, Decoder):
        raise ConfigError(
            f"{args.model} cannot be split: that needs a decoder of a built-in family, not an "
            "encoder or a model run through transformers. "
            "For more devices, use data_parallel_size without enable_expert_parallel."
        )
    if args.enable_expert_parallel:
        blocks = network.all_blocks() if isinstance(network, Decoder) else []
        if not any(block.find(Experts) for block in blocks):
            logger.warning("enable_expert_parallel has no effect: %s has no experts.", args.model)
        elif args.data_parallel_size > place.num_replicas:
            logger.warning("With pipeline stages, replicas share no experts: each holds them all.")


def open_platform(args: EngineArgs, place: Place) -> Platform:
    platform = select_platform(args.platform)
    count, needed = platform.device_count(), max(place.machine_devices) + 1
    if count is not None and place.device is not None:
        if needed > count:
            asker = "device_ids asks" if args.device_ids else "The parallel sizes ask"
            raise ConfigError(
                f"{asker} for {needed} devices, but platform {platform.name!r} sees {count} "
                "here. Ask for fewer, or span machines with distributed_executor_backend 'ray'."
            )
        platform.use_device(place.device)
    return platform


def share_machine(args: EngineArgs, platform: Platform, place: Place) -> EngineArgs:
    """Ranks on one device divide its memory, and ranks on the host its cores too."""
    is_host = platform.device_count() is None
    sharers = sum(is_host or device == place.device for device in place.machine_devices)
    if sharers <= 1:
        return args
    share = (args.gpu_memory_utilization or platform.default_memory_utilization) / sharers
    threads = args.cpu_threads
    if is_host and threads is None and "OMP_NUM_THREADS" not in os.environ:
        threads = max(usable_cores() // sharers, 1)
        torch.set_num_threads(threads)
    return replace(args, gpu_memory_utilization=share, cpu_threads=threads)


def join_ranks(args: EngineArgs, setup: Setup, place: Place) -> Ranks:
    """NCCL and its kin need a device for each rank. gloo goes through the host's memory."""
    platform, limits = setup.platform, setup.limits
    backend = "gloo" if place.shares_devices else platform.distributed_backend
    if backend is None:
        raise ConfigError(f"Platform {platform.name!r} has no collectives. Use one rank.")
    ranks = Ranks(place, backend, sums_in_order=args.deterministic)
    ours = limits.max_num_seqs, limits.max_num_batched_tokens, limits.block_size
    if list(ours) != ranks.least(*ours):  # they would pad their steps differently
        raise ConfigError(
            "The ranks' devices have different defaults. "
            "Set max_num_seqs, max_num_batched_tokens and block_size."
        )
    return ranks
