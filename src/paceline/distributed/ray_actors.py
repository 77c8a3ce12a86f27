"""Starts ranks as Ray actors. Ray only places them: they then talk as local ranks do, over TCP."""

import hmac
import os
import secrets
import signal
import socket
import time
import weakref
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from paceline.config import EngineArgs
from paceline.config.parallel import ALONE, Place, joined_replicas, num_ranks
from paceline.distributed import wire
from paceline.distributed.rank_main import Rank
from paceline.distributed.supervisor import RankHandle
from paceline.exceptions import ConfigError, EngineDeadError, install_command
from paceline.process import Channel

try:
    import ray
    from ray.util.placement_group import placement_group, remove_placement_group
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError as error:
    raise ConfigError(
        f"distributed_executor_backend 'ray' needs Ray ({error}). Run {install_command('ray')}."
    ) from None

# Ray's names for the platforms' devices, and the variables through which it hands them out.
_RESOURCES = {"cuda": "GPU", "rocm": "GPU", "ascend": "NPU", "tpu": "TPU"}
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
_KEY_SIZE = 32
_START_S = 180.0  # for actors to come up and connect, once their resources are reserved

_connected: "weakref.WeakSet[RayActors]" = weakref.WeakSet()  # users of our own `ray.init`


class _Location(NamedTuple):
    node: str
    address: str
    pid: int
    devices: list[str]


class _RankActor:
    def location(self, resource: str) -> _Location:
        context = ray.get_runtime_context()
        devices = context.get_accelerator_ids().get(resource, [])
        return _Location(
            context.get_node_id(), ray.util.get_node_ip_address(), os.getpid(), devices
        )

    def open_store(self, address: str) -> tuple[int, int]:
        """The port and descriptor of a socket at which the ranks will meet."""
        listener = _listen(address)
        return listener.getsockname()[1], listener.detach()

    def run(self, engine: tuple[str, int], keys: list[bytes], devices: list[str]) -> None:
        for variable in _VISIBILITY:  # peers on one machine are faster if they see each other
            if devices and os.environ.get(variable):
                os.environ[variable] = ",".join(devices)
        commands, pings = (_without_delay(socket.create_connection(engine)) for _ in keys)
        for connection, key in zip((commands, pings), keys, strict=True):
            connection.sendall(key)
        Rank(Channel(commands, wire.Command), Channel(pings, None)).serve()


class RayActors:
    def __init__(self, args: EngineArgs) -> None:
        self.ranks: list[RankHandle] = []
        self._runs: list[Any] = []
        self._held = ExitStack()
        try:
            self._connect()
            self._start(args)
        except ray.exceptions.RayError as error:
            self.stop(0)
            raise EngineDeadError(
                f"Ray could not start the ranks. Check that every node has this version of "
                f"paceline. {error}"
            ) from None
        except BaseException:
            self.stop(0)
            raise

    def describe_exit(self, rank: int) -> str:
        return "has gone: its process or its node has ended"

    def stop(self, grace_s: float) -> None:
        with suppress(ray.exceptions.RayError), self._held:
            if self._runs and grace_s and ray.is_initialized():
                ray.wait(self._runs, num_returns=len(self._runs), timeout=grace_s)
            self._runs = []

    def _connect(self) -> None:
        if ray.is_initialized() and not _connected:  # the application's own connection
            return
        if not _connected:
            handler = signal.getsignal(signal.SIGTERM)
            try:
                ray.init(address=os.environ.get("RAY_ADDRESS") or "auto")
            except ConnectionError as error:
                raise ConfigError(
                    "No Ray cluster was found. Start one with `ray start --head`, or set "
                    f"RAY_ADDRESS. Ray says: {error}"
                ) from None
            with suppress(ValueError, TypeError):  # only the main thread can restore it
                signal.signal(signal.SIGTERM, handler)
        _connected.add(self)
        self._held.callback(self._disconnect)

    def _disconnect(self) -> None:
        _connected.discard(self)
        if not _connected:
            ray.shutdown()

    def _start(self, args: EngineArgs) -> None:
        resource = _resource(args)
        actors = self._make_actors(args, resource)
        locations = ray.get([actor.location.remote(resource) for actor in actors], timeout=_START_S)
        # A stage's ranks talk the most, so those of a node are numbered together.
        order = sorted(range(len(actors)), key=lambda i: (locations[i].address, locations[i].node))
        actors, locations = [actors[i] for i in order], [locations[i] for i in order]
        ours, theirs = ray.util.get_node_ip_address(), {location.address for location in locations}
        home = ALONE.address
        addresses = [home if len(theirs) == 1 else location.address for location in locations]
        port, descriptor = ray.get(actors[0].open_store.remote(addresses[0]), timeout=_START_S)

        keys = [[secrets.token_bytes(_KEY_SIZE) for _ in range(2)] for _ in actors]
        places = []
        with _listen(home if theirs == {ours} else ours) as listener:
            for rank, (actor, location) in enumerate(zip(actors, locations, strict=True)):
                beside = [other for other in locations if other.node == location.node]
                devices = [device for other in beside for device in other.devices]
                self._runs.append(actor.run.remote(listener.getsockname()[:2], keys[rank], devices))
                place = Place(
                    rank=rank,
                    num_shards=args.tensor_parallel_size,
                    num_stages=args.pipeline_parallel_size,
                    num_replicas=joined_replicas(args),
                    device=beside.index(location),
                    machine_devices=tuple(range(len(beside))),
                    address=addresses[rank],
                    store=f"tcp://{addresses[0]}:{port}",
                    store_descriptor=None if rank else descriptor,
                )
                places.append(place)
            found = self._accept(listener, [key for pair in keys for key in pair])
        for place, location, pair in zip(places, locations, keys, strict=True):
            where = f"process {location.pid} on {location.address}"
            commands = Channel[wire.Event](found[pair[0]], wire.Event)
            pings = Channel[wire.Pong](found[pair[1]], wire.Pong)
            self.ranks.append(RankHandle(place, where, commands, pings))

    def _make_actors(self, args: EngineArgs, resource: str) -> list[Any]:
        count, each = num_ranks(args), (args.cpu_threads or 1) if resource == "CPU" else 1
        group = placement_group([{resource: each}] * count, strategy="PACK")
        self._held.callback(_if_connected, remove_placement_group, group)
        if not group.wait(args.distributed_timeout_seconds):
            total, free = ray.cluster_resources(), ray.available_resources()
            raise ConfigError(
                f"{count} ranks need {each} {resource} each, but of the Ray cluster's "
                f"{total.get(resource, 0):g}, {free.get(resource, 0):g} are free. Add nodes, ask "
                "for fewer ranks, or raise distributed_timeout_seconds to wait longer."
            )
        named = {"CPU": "num_cpus", "GPU": "num_gpus"}.get(resource)
        needs = {"num_cpus": 0} | ({named: each} if named else {"resources": {resource: each}})
        kind = ray.remote(**needs)(_RankActor)
        actors = [
            kind.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, i)).remote()
            for i in range(count)
        ]
        for actor in actors:
            self._held.callback(_if_connected, ray.kill, actor)
        return actors

    def _accept(self, listener: socket.socket, keys: list[bytes]) -> dict[bytes, socket.socket]:
        """For each key, the connection that sent it. Any other connection is closed."""
        found: dict[bytes, socket.socket] = {}
        deadline = time.monotonic() + _START_S
        listener.settimeout(1)
        while len(found) < len(keys):
            ray.get(ray.wait(self._runs, timeout=0)[0])  # raises if an actor has failed
            if time.monotonic() > deadline:
                raise EngineDeadError(
                    f"The ranks did not reach the engine at {listener.getsockname()[0]} within "
                    f"{_START_S:g} s. Let the cluster's nodes reach each other on all TCP ports."
                )
            with suppress(OSError), ExitStack() as unless_known:
                connection = unless_known.enter_context(listener.accept()[0])
                connection.settimeout(5)
                shown = connection.recv(_KEY_SIZE, socket.MSG_WAITALL)
                if any(hmac.compare_digest(shown, key) for key in keys if key not in found):
                    found[shown] = _without_delay(connection)
                    self._held.push(unless_known.pop_all())
        return found


def _resource(args: EngineArgs) -> str:
    """The engine's own machine need have no device, so "auto" goes by what the cluster has."""
    if args.platform != "auto":
        return _RESOURCES.get(args.platform, "CPU")
    present = ray.cluster_resources()
    return next((name for name in _RESOURCES.values() if present.get(name)), "CPU")


def _if_connected(release: Any, thing: Any) -> None:
    """At exit, Ray may have gone first, and any call would start a new cluster."""
    if ray.is_initialized():
        release(thing)


def _listen(address: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family)


def _without_delay(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
