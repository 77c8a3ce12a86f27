"""Starts a worker in this process. Until then torch is not imported."""

from functools import cache
from typing import TYPE_CHECKING

from paceline.config import EngineArgs
from paceline.config.parallel import Place
from paceline.process.heap import collector_paused, import_torch
from paceline.worker import rpc

if TYPE_CHECKING:
    from paceline.worker.worker import Worker


def start_worker(args: EngineArgs, place: Place) -> "Worker":
    return rpc.extended(_import_worker(), args.worker_extension_cls)(args, place)


@cache  # resuming the collector is slow, so only the first engine pauses it
def _import_worker() -> "type[Worker]":
    import_torch()
    with collector_paused():
        from paceline.worker.worker import Worker

    return Worker
