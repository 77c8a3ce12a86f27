"""Joins the programs that a step calls into one.

The step's calls are written on a tape, which names values by number and holds no array. So
weights are arguments and never constants, and steps with equal tapes share one executable.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from paceline.platforms.tpu.cells import Cell, Program, Signature
from paceline.platforms.tpu.device import Device, Executable


class _Call(NamedTuple):
    signature: Signature
    arguments: tuple[int, ...]
    results: tuple[int, ...]  # an updated argument keeps its number


class _Tape(NamedTuple):
    inputs: tuple[int, ...]  # the updated ones first
    calls: tuple[_Call, ...]
    outputs: tuple[int, ...]  # the updated inputs, then the step's result


def capture(device: Device, step: Callable[[], Cell]) -> Callable[[], Cell]:
    recorder = _Recorder()
    device.recorder = recorder.record
    try:
        result = step()
    finally:
        device.recorder = None
    cells, num_updated, tape = recorder.finish(result)
    executable, shape = device.bind(_player(num_updated), *cells, tape=tape)[0], result.shape
    return lambda: device.launch(executable, cells)[0].showing(*shape)


class _Recorder:
    def __init__(self) -> None:
        self._numbers: dict[Cell, int] = {}
        self._inputs: dict[Cell, bool] = {}  # cells from before the step: whether it updates them
        self._calls: list[_Call] = []

    def record(self, executable: Executable, cells: Sequence[Cell]) -> list[Cell]:
        updates = executable.signature.program.updates
        for index, cell in enumerate(cells):
            if cell not in self._numbers:
                self._inputs[cell] = False
            if index < updates and cell in self._inputs:
                self._inputs[cell] = True
            self._number(cell)
        results = list(map(Cell, executable.results[updates:]))
        arguments = tuple(map(self._number, cells))
        numbers = (*arguments[:updates], *map(self._number, results))
        self._calls.append(_Call(executable.signature, arguments, numbers))
        return results

    def finish(self, result: Cell) -> tuple[list[Cell], int, _Tape]:
        cells = sorted(self._inputs, key=lambda cell: not self._inputs[cell])
        inputs, num_updated = tuple(map(self._number, cells)), sum(self._inputs.values())
        outputs = (*inputs[:num_updated], self._numbers[result])
        return cells, num_updated, _Tape(inputs, tuple(self._calls), outputs)

    def _number(self, cell: Cell) -> int:
        return self._numbers.setdefault(cell, len(self._numbers))


@cache
def _player(num_updated: int) -> Program:
    return Program(step, num_updated)


def step(*arrays: Any, tape: _Tape) -> tuple[Any, ...]:
    values = dict(zip(tape.inputs, arrays, strict=True))
    for (program, structure, _, settings), arguments, results in tape.calls:
        given = structure.unflatten([values[number] for number in arguments])
        values.update(zip(results, program.jitted(*given, **dict(settings)), strict=True))
    return tuple(values[number] for number in tape.outputs)
