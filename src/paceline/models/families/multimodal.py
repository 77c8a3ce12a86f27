"""The names in a multimodal checkpoint. Whichever of its towers do not run are never read."""

from collections.abc import Mapping

from paceline.models.layers import Scope
from paceline.models.loading.checkpoint import Naming

# transformers 5 has `model.language_model.layers`. Earlier files have `language_model.model.layers`
# and `language_model.lm_head`. With the prefix gone, `Network` restores the root.
_PREFIX = {
    r"^(model\.)?language_model\.": "",
    r"vision_tower\.vision_model\.": "vision_tower.",
}
_TOWERS = (
    "visual.",
    "vision_tower.",
    "vision_adapter.",
    "vision_embedder.",
    "vision_projection.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
    "multi_modal_projector.",
)


def text_tower(renames: Mapping[str, str] | None = None, foreign: tuple[str, ...] = ()) -> Naming:
    """With a family's own `Naming` fields. It reads a checkpoint of the text model alone too."""
    return Naming({**_PREFIX, **(renames or {})}, (*_TOWERS, *foreign))


TEXT_TOWER = text_tower()


def text_model_type(model: Scope, *known: str) -> str:
    """The text tower's own type, which must be among `known`. The first is the default."""
    if (kind := str(model.config.get("text_model_type", known[0]))) not in known:
        raise model.config.bad_field("text_config.model_type", kind, " or ".join(known))
    return kind
