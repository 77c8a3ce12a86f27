"""The loaded library, and the encoding of calls to it (csrc/call.h)."""

import ctypes
import struct
from pathlib import Path

from paceline.platforms.cpu.build import KernelsUnavailable, find_library

INSTRUCTION_SETS = ("avx512", "avx512bw", "avx2", "neon", "portable")  # fastest first

_MAX_ARGS = 29
_LAYOUTS = [struct.Struct(f"{3 + n}q{8 * (_MAX_ARGS - n)}x") for n in range(_MAX_ARGS + 1)]
CALL_SIZE = _LAYOUTS[0].size


def double_bits(value: float) -> int:
    """The argument word for a C double."""
    return int.from_bytes(struct.pack("<d", value), "little", signed=True)


class Kernels:
    """The kernels of one instruction set: by default, the fastest that this processor has."""

    def __init__(self, instruction_set: str | None = None, path: Path | None = None) -> None:
        self.path = path or find_library()
        try:
            self._library = ctypes.CDLL(str(self.path))
        except OSError as error:
            raise KernelsUnavailable(
                f"the CPU kernels did not load ({error}). Delete that file, and start again."
            ) from error
        self.usable_instruction_sets = [
            name for name in INSTRUCTION_SETS if self._asks(f"{name}_is_usable")
        ]
        self.instruction_set = instruction_set or self.usable_instruction_sets[0]
        if self.instruction_set not in self.usable_instruction_sets:
            raise KernelsUnavailable(
                f"this processor cannot run the {instruction_set!r} kernels. "
                f"Use one of {self.usable_instruction_sets}."
            )
        self.has_bfloat16_dot = self._asks(f"{self.instruction_set}_has_bfloat16_dot")
        self._addresses: dict[str, int] = {}
        self.panel_width = self._constant(f"{self.instruction_set}_panel_width")
        self.tile_rows = self._constant(f"{self.instruction_set}_tile_rows")
        self.latent_keys = self._constant(f"{self.instruction_set}_latent_keys")
        self.latent_parts = self._constant(f"{self.instruction_set}_latent_parts")
        self.chunk_keys = self._constant(f"{self.instruction_set}_chunk_keys")
        self.block_inputs = self._constant(f"{self.instruction_set}_block_inputs")
        self.block_words = self._constant(f"{self.instruction_set}_block_words")
        self.short_group = self._constant(f"{self.instruction_set}_short_group")
        self.strip_columns = self._constant(f"{self.instruction_set}_strip_columns")
        self.span_tokens = self._constant("span_tokens")

    def encode(self, name: str, tasks: int, max_claim: int, args: tuple[int, ...]) -> bytes:
        """A `Call` of the named kernel. `args` are the fields of its struct, in order."""
        address = self._addresses.get(name) or self._look_up(name)
        return _LAYOUTS[len(args)].pack(address, tasks, max_claim, *args)

    def _look_up(self, name: str) -> int:
        kernel = getattr(self._library, f"paceline_{self.instruction_set}_{name}", None)
        kernel = kernel or self._library[f"paceline_plain_{name}"]
        self._addresses[name] = ctypes.c_size_t.from_buffer(kernel).value
        return self._addresses[name]

    def _asks(self, question: str) -> bool:
        check = getattr(self._library, f"paceline_{question}", None)
        if check is None:
            return False
        check.restype = ctypes.c_bool
        return bool(check())

    def _constant(self, name: str) -> int:
        return ctypes.c_int64.in_dll(self._library, f"paceline_{name}").value
