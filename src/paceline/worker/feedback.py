"""What the last pipeline stage drew, for the row tables of the stages before it."""

from typing import NamedTuple


class Feedback(NamedTuple):
    row: int
    num_rejected: int  # drafts at the end of the row's last step that turned out wrong
    token_ids: list[int]  # the row's next inputs: the draw, then any new drafts
