"""What `add_observer` takes, and the reports that it is given."""

from paceline.requests.observer import Observer, SequenceReport, StepReport

__all__ = ["Observer", "SequenceReport", "StepReport"]
