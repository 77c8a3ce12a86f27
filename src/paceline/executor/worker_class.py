"""Imports the worker, and torch with it, only in a process that runs one."""

from functools import cache
from typing import TYPE_CHECKING

from paceline.heap import collector_paused

if TYPE_CHECKING:
    from paceline.worker.worker import Worker


@cache  # the end of a pause walks every frozen object, which later engines need not wait for
def import_worker() -> "type[Worker]":
    with collector_paused():
        from paceline.worker.worker import Worker

    return Worker
