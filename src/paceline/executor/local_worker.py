"""Starts a worker in this process. Until then torch is not imported."""

from functools import cache
from typing import TYPE_CHECKING

from paceline.config import EngineArgs
from paceline.config.parallel import Place
from paceline.heap import collector_paused
from paceline.worker import rpc

if TYPE_CHECKING:
    from paceline.worker.worker import Worker


def start_worker(args: EngineArgs, place: Place) -> "Worker":
    return rpc.extended(_import_worker(), args.worker_extension_cls)(args, place)


@cache  # the end of a pause walks every frozen object, which later engines need not wait for
def _import_worker() -> "type[Worker]":
    with collector_paused():
        from paceline.worker.worker import Worker

    return Worker
