"""Finds what models need of their devices, in a process that ends, since that takes torch."""

import logging
from collections.abc import Sequence

from paceline.config import EngineArgs
from paceline.exceptions import EngineDeadError
from paceline.messages import MemoryNeed
from paceline.process import Channel, Child, ProcessContext, run_child
from paceline.process.heap import collector_paused
from paceline.process.payloads import Failed, decode_options, encode_options


def survey(models: Sequence[EngineArgs]) -> list[MemoryNeed | Exception]:
    """For each model, its need or the reason why it cannot start. No weights are fetched."""
    options = [encode_options(args) for args in models]
    child = Child[MemoryNeed | Failed](__name__, MemoryNeed | Failed, ProcessContext.now())
    try:
        child.channel.send(options)
        found = [one.as_error() if isinstance(one, Failed) else one for one in child.channel]
    finally:
        child.hang_up(grace_s=0)
        child.wait_until_gone()
        child.channel.close()
    lost = EngineDeadError("The process that reads the model's config ended early.")
    return [*found, *[lost] * (len(models) - len(found))]


def _main(parent: Channel[list[str]]) -> None:
    logging.getLogger("paceline").setLevel(logging.ERROR)  # a load gives the same warnings
    with collector_paused():
        from paceline.worker.estimate import estimate_need

    for options in next(iter(parent), []):
        try:
            parent.send(estimate_need(decode_options(options)))
        except Exception as error:
            parent.send(Failed.of(error))


if __name__ == "__main__":
    run_child(_main, list[str])
