"""`Loader`: reads a checkpoint's modules by name, and packs them for the platform."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from paceline.models.checkpoint import Checkpoint
from paceline.models.formats import WeightFormat
from paceline.models.quantize import quantize
from paceline.platforms.ops import Ops
from paceline.platforms.tensors import Activation, ExpertWeights, LinearWeight, Norm, Routing
from paceline.platforms.weights import Weights, as_floats, format_of, stack_rows


@dataclass(frozen=True)
class Loader:
    ops: Ops
    checkpoint: Checkpoint
    weight_format: WeightFormat = field(default_factory=WeightFormat)

    def first_present(self, names: Sequence[str], tensor: str = "") -> str:
        """The first name with `tensor` under it, or else a weight; if none, the very first."""
        endings = [tensor] if tensor else [".weight", ".qweight", ".weight_packed"]
        present = (name for name in names if any(name + e in self.checkpoint for e in endings))
        return next(present, names[0])

    def linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        has_bias: bool = False,
        activation: Activation | None = None,
        transposed: bool = False,
    ) -> LinearWeight:
        """One weight from the named projections, stacked in order."""
        biases = [self._read(f"{name}.bias", size) for name, size in outputs.items() if has_bias]
        matrix = self.matrix(outputs, inputs, transposed)
        return self.ops.pack_linear(matrix, torch.cat(biases) if biases else None, activation)

    def vocabulary(self, name: str, size: int, width: int) -> LinearWeight:
        """An embedding or an output head."""
        return self.ops.pack_linear(self._shrink(self._stored(name, size, width), True))

    def table(self, name: str, size: int, width: int, first_row: int = 0) -> LinearWeight:
        """A small embedding, which is not worth quantizing."""
        return self.ops.pack_linear(self._stored(name, size, width)[first_row:])

    def matrix(self, outputs: dict[str, int], inputs: int, transposed: bool = False) -> Weights:
        parts = [self._stored(name, size, inputs, transposed) for name, size in outputs.items()]
        return self._shrink(stack_rows(parts))

    def matrices(self, tensor: str, count: int, outputs: int, inputs: int) -> list[Weights]:
        return [self._shrink(matrix) for matrix in self._read(tensor, count, outputs, inputs)]

    def experts(
        self, router: str, gate_ups: list[Weights], downs: list[Weights], routing: Routing
    ) -> ExpertWeights:
        matrix = as_floats(self._stored(router, len(downs), downs[0].shape[0]))
        return self.ops.pack_experts(matrix, _alike(gate_ups), _alike(downs), routing)

    def norm(
        self,
        name: str,
        size: int,
        eps: float,
        *,
        has_bias: bool = False,
        offset: float = 0.0,
        scale: float = 1.0,
    ) -> Norm:
        """Its gain is the stored one plus `offset`, and its result is multiplied by `scale`."""
        gain = self._read(f"{name}.weight", size)
        if (offset, scale) != (0, 1):
            gain = (gain.float() + offset) * scale
        bias = self.ops.pack_vector(self._read(f"{name}.bias", size) * scale) if has_bias else None
        return Norm(self.ops.pack_vector(gain), eps, bias)

    def _stored(self, name: str, outputs: int, inputs: int, transposed: bool = False) -> Weights:
        device, shape = self.ops.load_device, (outputs, inputs)
        if (quantized := self.weight_format.read(self.checkpoint, name, shape, device)) is not None:
            return quantized
        if transposed:
            return self._read(f"{name}.weight", inputs, outputs).T
        return self._read(f"{name}.weight", outputs, inputs)

    def _shrink(self, matrix: Weights, is_vocabulary: bool = False) -> Weights:
        kind = self.weight_format.kind
        if kind is None or self.weight_format.reader is not None:
            return matrix
        return quantize(as_floats(matrix), kind, is_vocabulary=is_vocabulary)

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        return self.checkpoint.read(name, shape, self.ops.load_device)


def _alike(matrices: list[Weights]) -> Sequence[Weights]:
    """A quantizer can leave out an expert that its samples never reached."""
    return matrices if len(set(map(format_of, matrices))) == 1 else [*map(as_floats, matrices)]
