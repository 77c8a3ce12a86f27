"""`GgufModel`: one GGUF file, or the parts of a split one."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

from paceline.config.gguf.architectures import ARCHITECTURES
from paceline.config.gguf.conversion import Conversion
from paceline.config.gguf.header import FLOAT_TYPES, StoredTensor, read_header
from paceline.config.gguf.names import parts_of
from paceline.config.gguf.views import View
from paceline.config.gguf.vocabulary import Vocabulary
from paceline.exceptions import ModelLoadError

# Fields of generation_config.json, and their keys under general.sampling.
_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


class GgufModel:
    def __init__(self, name: str, fetch: Callable[[str], Path]) -> None:
        """`fetch` gives a file's path, and may download it. Only the first part has metadata."""
        self._names, self._fetch = parts_of(name), fetch
        self.header = read_header(fetch(self._names[0]))

    @cached_property
    def paths(self) -> list[Path]:
        if (count := self.header.get("split.count") or 1) != len(self._names):
            raise ModelLoadError(
                f"{self.header.path} is one of {count} parts, but its name does not say so. Give "
                "the parts their own names again, which end as in -00001-of-00003.gguf."
            )
        return [self._fetch(name) for name in self._names]

    @property
    def views(self) -> dict[str, View]:
        """By their names in a Hugging Face checkpoint."""
        return self._conversion.views

    def read_text(self, name: str) -> str:
        """One of `names.IMPLIED_FILES`."""
        with self._explained():
            contents: dict[str, Callable[[], dict[str, Any]]] = {
                "config.json": self._config,
                "generation_config.json": self._generation_config,
                "tokenizer.json": lambda: self._vocabulary.tokenizer(),
                "tokenizer_config.json": lambda: self._vocabulary.settings(),
            }
            return json.dumps(contents[name](), ensure_ascii=False)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.header)

    @cached_property
    def _conversion(self) -> Conversion:
        architecture = str(self.header["general.architecture"])
        if architecture not in ARCHITECTURES or self.header.get("general.type") == "adapter":
            kind = "an adapter" if architecture in ARCHITECTURES else repr(architecture[:40])
            raise ModelLoadError(
                f"{self.header.path} holds {kind}, which is not supported in GGUF. Use the model's "
                f"safetensors checkpoint, or one of these: {', '.join(ARCHITECTURES)}."
            )
        with self._explained():
            conversion = Conversion(self.header, self._tensors())
            ARCHITECTURES[architecture](conversion)
        if unused := conversion.unused():  # to leave one out would give wrong results
            raise ModelLoadError(
                f"{self.header.path} has the tensor {unused[0][:80]}, which is not supported in a "
                f"{architecture} model. Use the model's safetensors checkpoint."
            )
        return conversion

    def _tensors(self) -> dict[str, StoredTensor]:
        headers = [self.header, *map(read_header, self.paths[1:])]
        tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
        count = self.header.get("split.tensors.count", len(tensors))
        if [one.get("split.no", 0) for one in headers] != [*range(len(headers))]:
            raise ValueError("its parts are out of order")
        if count != len(tensors):
            raise ValueError(f"its parts have {len(tensors)} of its {count} tensors")
        return tensors

    def _config(self) -> dict[str, Any]:
        fields, sizes, modules = dict(self._conversion.fields), Counter[str](), {}
        for name, view in self.views.items():
            sizes[view.type] += prod(view.shape) * (len(view.shape) > 1)
            if view.type not in FLOAT_TYPES:
                modules[name if len(view.shape) == 3 else name.removesuffix(".weight")] = view.type
        if modules:
            fields["quantization_config"] = {"quant_method": "gguf", "modules": modules}
        is_wide = sizes.most_common(1)[0][0] == "F32" and not modules
        narrow = "float16" if sizes["F16"] > sizes["BF16"] else "bfloat16"
        return fields | {"dtype": "float32" if is_wide else narrow}

    def _generation_config(self) -> dict[str, Any]:
        stated = {
            name: self.header.get(f"general.sampling.{_SAMPLING[name]}") for name in _SAMPLING
        }
        return stated | {"eos_token_id": self._vocabulary.ending_ids()}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Metadata of the wrong type or size fails wherever it is first used."""
        try:
            yield
        except ModelLoadError:
            raise
        except KeyError as error:
            raise self.header.malformed(f"it has no {error.args[0]}") from None
        except (ValueError, TypeError, AttributeError, IndexError, ArithmeticError) as error:
            raise self.header.malformed(error) from None
