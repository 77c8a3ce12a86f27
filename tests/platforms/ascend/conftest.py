"""The cases_*.py files run where torch_npu is the emulator. test_ascend.py starts them."""

import pytest

from tests.support.npu import CODES


@pytest.fixture
def become(monkeypatch):
    """Gives a function that turns the emulated chip into one of a family."""
    import torch_npu  # noqa: F401

    from tests.support.npu.chip import chip

    def become(family):
        monkeypatch.setattr(chip, "code", CODES[family])
        monkeypatch.setattr(chip, "compiles_just_in_time", True)
        chip.calls.clear()
        chip.waits.clear()
        return chip

    return become
