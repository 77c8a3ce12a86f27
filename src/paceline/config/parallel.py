"""The options that split a model over devices, and a rank's place among them."""

import os
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from paceline.checks import choice, is_integer, shown
from paceline.exceptions import ConfigError

if TYPE_CHECKING:
    from paceline.config.args import EngineArgs

MAX_RANKS = 1024
NOT_IN_LOCKSTEP = (
    "cannot run with 'external_launcher' over several ranks, since its steps depend on timing. "
    "Use a server, or set tensor_parallel_size to 1."
)

ALL_GATHER = "allgather_reducescatter"
ALL_TO_ALL = "all_to_all"
# vLLM names a library where paceline names the exchange that the library makes.
_EXPERT_METHODS = {
    "allgather": ALL_GATHER,
    "naive": ALL_GATHER,
    "alltoall": ALL_TO_ALL,
    "all2all": ALL_TO_ALL,
    "pplx": ALL_TO_ALL,
}
_ALL_TO_ALL_LIBRARIES = ("deepep", "flashinfer", "mori", "nixl")


def read_expert_method(name: str, value: Any) -> str:
    if isinstance(value, str):
        is_library = value.startswith(_ALL_TO_ALL_LIBRARIES)
        value = ALL_TO_ALL if is_library else _EXPERT_METHODS.get(value, value)
    return choice(name, value, ("auto", ALL_GATHER, ALL_TO_ALL))


def read_executor(name: str, value: Any) -> str:
    return choice(name, value, ("auto", "uni", "mp", "ray", "external_launcher"))


def read_device_ids(name: str, value: Any) -> list[int]:
    """A list of numbers, or text such as "0,1"."""
    items = value if isinstance(value, list | tuple) else [value]
    words = [word for item in items for word in (item.split(",") if type(item) is str else [item])]
    ids: list[Any]
    ids = [int(w) if type(w) is str and w.strip().isdecimal() and len(w) < 9 else w for w in words]
    if not ids or not all(is_integer(one) and 0 <= one < MAX_RANKS for one in ids):
        raise ConfigError(f"{name} must be device numbers, such as 0,1, but got {shown(value)}.")
    return [int(one) for one in ids]


def joined_replicas(args: "EngineArgs") -> int:
    """How many replicas are one engine: they share their experts, and take each step together."""
    shares = args.enable_expert_parallel and args.pipeline_parallel_size == 1
    return args.data_parallel_size if shares else 1


def num_engines(args: "EngineArgs") -> int:
    return args.data_parallel_size // joined_replicas(args)


def num_ranks(args: "EngineArgs") -> int:
    """Of one engine."""
    return args.tensor_parallel_size * args.pipeline_parallel_size * joined_replicas(args)


def runs_in_lockstep(args: "EngineArgs") -> bool:
    """Whether each rank has an engine of its own, which must plan the same steps as the others."""
    return args.distributed_executor_backend == "external_launcher" and num_ranks(args) > 1


def check_together(args: "EngineArgs") -> None:
    ranks, backend = num_ranks(args), args.distributed_executor_backend
    total = ranks * num_engines(args)
    sizes = "tensor_parallel_size, pipeline_parallel_size and data_parallel_size"
    if total > MAX_RANKS:
        raise ConfigError(f"{sizes} ask for {total} ranks. The most is {MAX_RANKS}.")
    if backend == "uni" and ranks > 1:
        raise ConfigError(
            f"distributed_executor_backend 'uni' runs one rank, but the model is split over "
            f"{ranks}. Use 'mp' or 'ray', or leave it out."
        )
    if backend == "external_launcher" and (total > args.tensor_parallel_size or args.device_ids):
        raise ConfigError(
            "With distributed_executor_backend 'external_launcher', the launcher assigns the "
            "devices, and only tensor_parallel_size splits the model. Leave out the others."
        )
    if runs_in_lockstep(args) and (args.speculates or args.offloads):
        raise ConfigError(f"Speculation or offloading {NOT_IN_LOCKSTEP}")
    if args.offloads and joined_replicas(args) > 1:
        raise ConfigError(
            "Replicas that share their experts cannot offload their caches. Leave out "
            "kv_offloading_size and kv_store, or enable_expert_parallel."
        )
    if args.device_ids is not None and backend == "ray":
        raise ConfigError("Ray assigns the devices. Leave device_ids out.")
    if args.device_ids is not None and len(args.device_ids) != total:
        raise ConfigError(
            f"device_ids lists {len(args.device_ids)} devices, but {sizes} ask for {total} ranks. "
            "List one for each rank."
        )


class Place(Struct, frozen=True, kw_only=True):
    """Where one rank stands. Ranks are numbered stage by stage, or replica by replica."""

    rank: int = 0
    num_shards: int = 1  # tensor-parallel ranks in each stage
    num_stages: int = 1
    num_replicas: int = 1  # that share their experts; only with one stage
    device: int | None = None  # among its machine's; None is the current one
    machine_devices: tuple[int, ...] = (0,)  # of all ranks on its machine, other replicas' too
    shares_devices: bool = False  # whether any two ranks of its engine have the same one
    address: str = "127.0.0.1"  # at which the other ranks reach it
    store: str = ""  # where ranks meet: a file's path, or "tcp://host:port"
    store_descriptor: int | None = None  # rank 0's socket, bound to that port
    is_launched: bool = False  # by another program, whose process group it then lives in

    @property
    def num_ranks(self) -> int:
        return self.num_shards * self.num_stages * self.num_replicas

    @property
    def shard(self) -> int:
        return self.rank % self.num_shards

    @property
    def stage(self) -> int:
        return self.rank // self.num_shards % self.num_stages

    @property
    def replica(self) -> int:
        return self.rank // (self.num_shards * self.num_stages)

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.num_stages - 1


ALONE = Place()


def local_places(args: "EngineArgs", replica: int) -> list[Place]:
    """Of one engine's ranks, when all engines are on this machine."""
    count = num_ranks(args)
    if args.distributed_executor_backend == "external_launcher":
        return [_launched_place(count)]
    devices = tuple(args.device_ids or range(count * num_engines(args)))
    if args.device_ids is None and len(devices) == 1:
        return [ALONE]
    own = devices[replica * count : (replica + 1) * count]
    return [
        Place(
            rank=rank,
            num_shards=args.tensor_parallel_size,
            num_stages=args.pipeline_parallel_size,
            num_replicas=joined_replicas(args),
            device=device,
            machine_devices=devices,
            shares_devices=len(set(own)) < count,
        )
        for rank, device in enumerate(own)
    ]


def _launched_place(count: int) -> Place:
    """From the variables that torchrun and accelerate set. Consecutive ranks share a model."""
    texts = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    rank, size, device = (int(text) if text.isdecimal() else None for text in texts)
    if count > 1 and (rank is None or not size or size % count):
        raise ConfigError(
            f"With 'external_launcher', tensor_parallel_size {count} needs RANK, and a WORLD_SIZE "
            "that it divides. Start the processes with torchrun or accelerate."
        )
    return Place(
        rank=(rank or 0) % count,
        num_shards=count,
        device=device,
        machine_devices=(device or 0,),
        is_launched=True,
    )
