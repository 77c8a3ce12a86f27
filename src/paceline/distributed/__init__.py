"""Where workers run. The engine sees one `Executor`, however many devices stand behind it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from paceline.compat.scripts import cleanup_dist_env_and_memory as cleanup_dist_env_and_memory
from paceline.config import EngineArgs
from paceline.config.parallel import joined_replicas, local_places
from paceline.distributed.local_worker import start_worker
from paceline.messages import AdapterSpec, EngineInfo, TokenMask
from paceline.process.payloads import can_encode_options
from paceline.worker import rpc
from paceline.worker.protocol import Outcomes, PendingResult, StepPlan, Transfers


class Executor(Protocol):
    """Once a rank has died or got stuck, any call raises EngineDeadError, which names it."""

    info: EngineInfo

    def forward(self, plan: StepPlan) -> None:
        """Launch a step's forward pass, without waiting for it."""

    def sample(self, masks: dict[int, TokenMask] | None = None) -> PendingResult:
        """Launch the draw for the last forward pass. The step before it has been read.

        `masks` are by index in the plan's rows.
        """

    def start_transfers(self, transfers: Transfers) -> None:
        """For those that no plan carries. The last forward pass has had its draw launched."""

    def take_outcomes(self) -> Outcomes:
        """The jobs that every rank has ended since the last call. It does not wait."""

    def load_adapter(self, slot: int | None, adapter: AdapterSpec, replica: int = 0) -> None:
        """Read an adapter, and put it in `slot`, if any, for the steps not yet launched.

        `replica` counts among joined ones, each of which has slots of its own.
        A bad adapter raises ModelLoadError, and changes nothing.
        """

    def collective_rpc(
        self,
        method: rpc.Method,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Each rank's result, in order. `timeout` bounds the wait for other processes."""

    def check_health(self) -> None:
        """For when no step is running. It does not wait, so call it every so often."""

    def clear(self) -> None:
        """Forget every row, and any step that was left half done."""

    def shutdown(self) -> None:
        """Give back all memory, threads and processes. Calling it again does nothing."""


def create_executor(args: EngineArgs, replica: int = 0) -> Executor:
    """With one device, the worker itself is the executor, in this process."""
    backend, places = args.distributed_executor_backend, local_places(args, replica)
    if len(places) == 1 and backend != "ray" and not (backend == "mp" and can_encode_options(args)):
        return start_worker(args, places[0])
    from paceline.distributed.joint import JointExecutor
    from paceline.distributed.processes import LocalProcesses
    from paceline.distributed.remote import RemoteExecutor

    kind = JointExecutor if joined_replicas(args) > 1 else RemoteExecutor
    if backend != "ray":
        return kind(args, partial(LocalProcesses, places))
    from paceline.distributed.ray_actors import RayActors

    return kind(args, partial(RayActors, args))
