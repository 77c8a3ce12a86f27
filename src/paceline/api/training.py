"""The calls that a trainer makes on `LLM` and on `AsyncLLM`. docs/training.md is their guide."""

import asyncio
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from paceline import checks
from paceline.compat.trainers import OutputProcessor, field_of
from paceline.replicas.replica_set import ReplicaSet

if TYPE_CHECKING:
    from paceline.api.llm_engine import LLMEngine


class TrainerCalls:
    llm_engine: "LLMEngine"

    def init_weight_transfer_engine(self, request: Any) -> None:
        """Connect to the trainer that the request's `init_info` names."""
        info = field_of(request, "init_info")
        self.llm_engine._change_weights(lambda weights: weights.connect(info))

    def shutdown_weight_transfer_engine(self) -> None:
        self.llm_engine._change_weights(lambda weights: weights.disconnect())

    def start_weight_update(self) -> None:
        """Nothing is generated from now until `finish_weight_update`."""
        self.llm_engine._change_weights(lambda weights: weights.start())

    def update_weights(self, request: Any) -> None:
        """Take the tensors that the request's `update_info` lists, or holds under `weights`."""
        engine, info = self.llm_engine, field_of(request, "update_info")
        if (tensors := field_of(info, "weights")) is None:
            engine._change_weights(lambda weights: weights.receive(info))
        else:
            engine._local.weights.require_explicit()
            engine.model_executor.driver_worker.get_model().load_weights(tensors)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        """Commit the update. Its version is by default the number of updates so far."""
        self.llm_engine._change_weights(lambda weights: weights.finish(weight_version))

    def update_weight_version(self, new_version: str) -> None:
        self.llm_engine._change_weights(lambda weights: weights.rename(new_version))

    def get_weight_version(self) -> str:
        self.llm_engine._change_weights(lambda weights: weights.settle())
        return self.llm_engine._front.tracker.weight_version

    def get_world_size(self, include_dp: bool = True) -> int:
        return self.llm_engine._local.weights.world_size


class AsyncTrainerCalls:
    """Calls take turns, and cancelling one does not stop it. See also `TrainerCalls`."""

    _replica_set: ReplicaSet

    async def init_weight_transfer_engine(self, request: Any) -> None:
        training = self._replica_set.training
        await training.call(partial(training.weights.connect, field_of(request, "init_info")))

    async def shutdown_weight_transfer_engine(self) -> None:
        training = self._replica_set.training
        await training.call(training.weights.disconnect)

    async def start_weight_update(self) -> None:
        """Requests wait from now until `finish_weight_update`."""
        training = self._replica_set.training
        await training.call(training.weights.start)

    async def update_weights(self, request: Any) -> None:
        training = self._replica_set.training
        await training.call(partial(training.weights.receive, field_of(request, "update_info")))

    async def finish_weight_update(self, weight_version: str | None = None) -> None:
        training = self._replica_set.training
        await training.call(partial(training.weights.finish, weight_version))

    async def update_weight_version(self, new_version: str) -> None:
        training = self._replica_set.training
        await training.call(partial(training.weights.rename, new_version))

    async def get_weight_version(self) -> str:
        """That of the last commit."""
        return self._replica_set.tracker.weight_version

    def get_world_size(self, include_dp: bool = True) -> int:
        """The ranks that take part in a transfer; without `include_dp`, those of one replica."""
        training = self._replica_set.training
        self._replica_set.connect()
        return training.weights.world_size // (1 if include_dp else len(training.indices()))

    async def pause_generation(
        self, *, mode: Literal["abort", "wait", "keep"] = "abort", clear_cache: bool = True
    ) -> None:
        """Open requests are aborted, finished first, or kept. Only "keep" takes new ones.

        Without `clear_cache`, all cached state stays, also through updates before the resume.
        """
        checks.choice("mode", mode, ("abort", "wait", "keep"))
        training = self._replica_set.training
        await training.call(partial(training.pause, mode, checks.flag("clear_cache", clear_cache)))

    async def resume_generation(self) -> None:
        training = self._replica_set.training
        await training.call(training.resume)

    async def is_paused(self) -> bool:
        return self._replica_set.training.pause_mode is not None

    async def wait_for_requests_to_drain(self, drain_timeout: float = 300) -> None:
        """Raises TimeoutError if requests are still open after so many seconds."""
        replica_set = self._replica_set
        replica_set.connect()
        try:
            async with asyncio.timeout(drain_timeout):
                await replica_set.until(lambda: not replica_set.wakers)
        except TimeoutError:
            count = len(replica_set.wakers)
            raise TimeoutError(f"{count} requests are open after {drain_timeout} s.") from None

    def require_weights(self) -> None:
        """Raises WeightsMissingError while the engine cannot serve for lack of them."""
        self._replica_set.training.weights.require_present()

    @property
    def output_processor(self) -> OutputProcessor:
        replica_set = self._replica_set
        return OutputProcessor(lambda: len(replica_set.wakers))
