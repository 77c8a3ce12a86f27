"""A table that the recurrent ops and their kernels both read. Kernels compile without torch."""

from enum import IntEnum


class StateColumn(IntEnum):
    """A line of a step's state plan, which has one for each line of the schedule."""

    START = 0  # index of the sequence's first token within the step
    COUNT = 1  # its number of tokens; 0 marks padding, which touches nothing
    POSITION = 2  # of its first token
    COMMITTED = 3  # position of the state in SOURCE: at most `tail` before POSITION
    COMMIT = 4  # position of the state to leave in TARGET: POSITION or later
    SOURCE = 5
    TARGET = 6
