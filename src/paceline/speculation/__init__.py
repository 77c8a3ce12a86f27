"""Speculative decoding: drafts are proposed after a draw, and checked by the next one."""


def padded(drafts: list[int], count: int) -> list[int]:
    """The first `count` drafts in a row. Where a proposer had none to give, they are zeros."""
    return drafts[:count] + [0] * (count - len(drafts))
