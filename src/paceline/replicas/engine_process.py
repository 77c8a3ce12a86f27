"""The parent's handle on an engine process."""

import logging

from paceline.config import EngineArgs
from paceline.config.checkpoint_files import Fingerprint
from paceline.exceptions import EngineDeadError
from paceline.process import Child, ProcessContext
from paceline.process.payloads import encode_options
from paceline.replicas import wire


class EngineProcess(Child[wire.Event]):
    def __init__(self, context: ProcessContext, needs_torch: bool) -> None:
        super().__init__("paceline.replicas.engine_main", wire.Event, context, [int(needs_torch)])
        self.was_lost = False  # it failed, and was not told to go; the caller sets this

    def load(self, args: EngineArgs, replica: int, files: Fingerprint | None) -> None:
        """Tell it which engine to start. Until then, it only imports torch."""
        log_level = logging.getLogger("paceline").getEffectiveLevel()
        start = wire.Start(encode_options(args), log_level, replica, files)
        self.channel.send(start)

    def wait_until_ready(self) -> wire.Ready:
        events = self.channel.receive_all(wait=True)
        if events is None:
            self.hang_up()
            self.wait_until_gone()
            raise EngineDeadError(self.describe_exit())
        if isinstance(events[0], wire.Failed):
            self.hang_up()
            raise events[0].as_error()
        assert isinstance(events[0], wire.Ready)
        return events[0]

    def describe_exit(self) -> str:
        how = self.how_it_ended() or "has stopped answering, and cannot be killed"
        return f"The engine process {how}."
