"""Writes a checkpoint's tensors as the files that `load_format="sharded_state"` reads.

Every later release must read them. They are plain safetensors, with whole tensors under the
checkpoint's own names, so that any split of the model can load them: each rank maps only its part.
"""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from paceline.compat.scripts import ShardedStateLoader
from paceline.config.checkpoint_files import PARTS_KEY, part_name
from paceline.exceptions import ValidationError
from paceline.models.loading.weight_files import TensorEntry

_DEFAULT_PART_BYTES = 5 * 2**30


def save_parts(tensors: dict[str, TensorEntry], folder: Path, max_size: int | None) -> None:
    """A tensor that is larger than `max_size` has a file to itself."""
    parts: list[list[str]] = []
    room = -1
    for name, entry in tensors.items():
        if (size := entry.read().nbytes) > room:  # a tensor is only mapped, so this reads nothing
            parts.append([])
            room = max_size or _DEFAULT_PART_BYTES
        parts[-1].append(name)
        room -= size
    metadata = {"format": "pt", PARTS_KEY: str(len(parts))}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if (first := folder / part_name(0)).exists():
            pattern = ShardedStateLoader.TP_ONLY_PATTERN.format(rank="*", part="*")
            raise ValidationError(f"{first} exists. Delete {pattern}, or give another folder.")
        # The first part comes last, so that an unfinished save is not loaded, and can be repeated.
        for number, names in reversed([*enumerate(parts)]):
            # The copies separate tied tensors, which safetensors would refuse.
            held = {
                name: tensors[name].read().clone(memory_format=torch.contiguous_format)
                for name in names
            }
            save_file(held, folder / part_name(number), metadata)
            del held
    except (OSError, SafetensorError) as error:
        raise ValidationError(f"The weights cannot be saved in {folder}: {error}") from None
