"""The conformance suite's rig, with shorter prompts for Triton's interpreter."""

from paceline.conformance import rig
from paceline.conformance.rig import spec, tables_at_draw

__all__ = ["Rig", "spec", "tables_at_draw"]


class Rig(rig.Rig):
    def __init__(self, name, ops, dtype):
        super().__init__(name, ops, dtype)
        if name == "interpreter":
            self.prompt_lengths = 66, 3, 5
