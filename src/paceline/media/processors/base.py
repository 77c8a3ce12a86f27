"""What the families' processors share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct

from paceline.config import ModelConfig
from paceline.exceptions import ValidationError
from paceline.media.layout import Layout, Size, Timing
from paceline.messages import MediaLimits
from paceline.text.tokenizer import Tokenizer

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
Filter = Annotated[int, Meta(ge=0, le=5)]  # Pillow's numbers
Side = Annotated[int, Meta(ge=1, le=16384)]


class Processor(ABC):
    """For one kind of media. It does only arithmetic, with the results that transformers has.

    What the encoder depends on, such as the size of a patch, comes from config.json. The rest is
    in `Settings`, which the checkpoint, the options and a request set, each over the one before.
    """

    Settings: ClassVar[type[Struct]]
    placeholder: str  # the token whose positions take the encoder's rows
    marker: str  # the token that a chat template writes for an item, which its layout replaces
    around = ("", "")  # what templates write before and after the marker
    replaces_around = False  # whether the layout's text takes the place of those too

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer, limits: MediaLimits) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._limits = limits
        self._vision = config.section("vision_config")

    def read_settings(self, *layers: Mapping[str, Any]) -> Any:
        """Keys that are not settings are passed over, and null stands for the layer before."""
        merged: dict[str, Any] = {}
        for layer in map(self._respelled, layers):
            merged |= {key: value for key, value in layer.items() if value is not None}
        try:
            return msgspec.convert(merged, self.Settings)
        except msgspec.ValidationError as error:
            name = "mm_processor_kwargs"
            raise ValidationError(f"{name} has a wrong value: {error}.", parameter=name) from None

    @abstractmethod
    def lay_out(self, size: Size, timing: Timing, settings: Any) -> Layout:
        """An image has the timing of one frame."""

    def _respelled(self, layer: Mapping[str, Any]) -> Mapping[str, Any]:
        return layer

    def _token(self, name: str, default: int) -> str:
        """The token whose id config.json has under `name`, in either of its spellings."""
        stated = self._config.get(f"{name}_token_index", default)
        token_id = self._config.size(f"{name}_token_id", stated, least=0)
        token = self._tokenizer.convert_ids_to_tokens(token_id)
        if token is None or self._tokenizer.encode(token, add_special_tokens=False) != [token_id]:
            raise self._config.bad_field(f"{name}_token_id", token_id, "a special token's id")
        return str(token)
