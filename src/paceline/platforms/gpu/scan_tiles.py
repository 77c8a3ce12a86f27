"""Tiles of the recurrent kernels. `benchmarks/gpu/scans.py` times the choices."""

from typing import NamedTuple

import triton

from paceline.platforms.gpu.kernels.scan_chunks import CHUNK
from paceline.platforms.gpu.kernels.scan_tokens import Heads
from paceline.platforms.gpu.launcher import Chip


class ScanTile(NamedTuple):
    size: int  # a strip's columns; for a convolution, the rows
    warps: int
    stages: int = 1
    registers: int | None = None  # the most that a thread may use

    @property
    def settings(self) -> dict[str, int | None]:
        """For a launch. `stages` is for one loop, so the kernel takes it as a constant."""
        return {"num_warps": self.warps, "num_stages": 1, "maxnreg": self.registers}


def for_tokens(chip: Chip, num_seqs: int, shape: Heads) -> ScanTile:
    """Wider strips if there are enough of them, since each convolves the keys again."""
    is_few = chip.deterministic or num_seqs * shape.heads < 0.9 * chip.num_processors
    most = (4096 if is_few else 8192) // shape.key_tile
    # No two threads may hold one element, or one could read what the other has written back.
    strip = max(min(triton.next_power_of_2(shape.value_dim), most, 128), 16)
    # With memory as fast as Hopper's, one program must load its state while another computes.
    limits_registers = chip.has_hopper_shared_memory and not (is_few or shape.decays_by_key)
    registers = 128 if limits_registers else None
    return ScanTile(strip, 8 if strip * shape.key_tile > 8192 else 4, registers=registers)


def for_prepared(chip: Chip, num_tokens: int, shape: Heads) -> ScanTile | None:
    """None leaves the step to `scan_tokens`, which needs one launch less."""
    is_small = num_tokens * shape.heads < 7 * chip.num_processors
    if is_small or chip.deterministic or shape.decays_by_key:
        return None
    tile = for_tokens(chip, num_tokens, shape)
    return tile._replace(size=tile.size // 2, warps=tile.warps // 2) if tile.size >= 64 else tile


def for_convolving(chip: Chip, shape: Heads) -> ScanTile:
    return ScanTile(max(min(2048 // shape.key_tile, CHUNK.value), 1), 4)


def for_solving(chip: Chip, shape: Heads) -> ScanTile:
    return ScanTile(CHUNK.value, 4 if shape.key_tile <= 128 and not shape.decays_by_key else 8)


def for_chunks(chip: Chip, shape: Heads) -> ScanTile:
    """The narrowest strip with which one sequence fits in one wave, and the stages that fit."""
    strip, most = 16, (8192 if chip.has_hopper_shared_memory else 4096) // shape.key_tile
    while strip < min(shape.value_dim, most, 64):
        if shape.heads * -(-shape.value_dim // strip) <= chip.num_processors:
            break
        strip *= 2
    stage_bytes = 2 * CHUNK.value * ((2 + shape.is_delta) * shape.key_tile + CHUNK.value + strip)
    stages = (chip.shared_memory - 32 * 1024) // stage_bytes
    warps = 4 if strip * shape.key_tile <= 4096 else 8
    if not chip.has_hopper_shared_memory:
        # Its products read their operands from registers, so those hold one more stage.
        stages, warps = stages + 1, 8
    return ScanTile(strip, warps, max(min(stages, 3), 1))
