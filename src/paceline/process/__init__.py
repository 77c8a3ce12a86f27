"""The one way that paceline starts, talks to and stops its processes.

Engines, ranks and grammar launchers are each a `Child`, reached over a `Channel`.
"""

from paceline.process.channel import Channel, Poller, encode
from paceline.process.child import EXIT_GRACE_S, Child, ProcessContext, child_environment, run_child

__all__ = [
    "EXIT_GRACE_S",
    "Channel",
    "Child",
    "Poller",
    "ProcessContext",
    "child_environment",
    "encode",
    "run_child",
]
