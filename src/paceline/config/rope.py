"""Gathers the rotary settings of a config and its overrides into one `rope_parameters`.

That is transformers 5's form: one object with `rope_type`, `rope_theta` and the scaling's own
keys, or one such object for each layer type. transformers 4 spreads the same settings over
`rope_scaling` and several top-level keys. A setting that nothing states is left out, because its
default depends on the family.
"""

from typing import Any

from paceline.exceptions import ConfigError

Fields = dict[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"
ORIGINAL_LENGTH = "original_max_position_embeddings"
SECTIONS = ("rope_parameters", "rope_scaling")

# Top-level keys, and the parameter that each one sets.
_GLOBAL_KEYS = {
    "rotary_emb_base": "rope_theta",
    "global_rope_theta": "rope_theta",
    "rope_theta": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
    "partial_rotary_factor": "partial_rotary_factor",
}
_SLIDING_THETAS = ("local_rope_theta", "rope_local_base_freq")
KEYS = (*SECTIONS, *_GLOBAL_KEYS, *_SLIDING_THETAS, ORIGINAL_LENGTH)

# These describe the trained model, so they stay when another kind of scaling is chosen.
_UNSCALED = (
    "rope_theta",
    "partial_rotary_factor",
    "mrope_section",
    "mrope_interleaved",
    "llama_4_scaling_beta",
)
# Families whose sliding layers rotate differently, even if a transformers 4 file does not say so.
_LAYERED_FAMILIES = ("gemma3", "olmo3", "modernbert")


def is_layered(parameters: Fields) -> bool:
    """Whether there is one object for each layer type."""
    return any(isinstance(value, dict) for value in parameters.values())


def read(fields: Fields) -> Fields:
    """The `rope_parameters` that a file states, in either spelling."""
    stated = {name: fields[name] for name in KEYS if fields.get(name) not in (None, {})}
    layers = [name for key in SECTIONS for name in _layer_types(stated.get(key, {}))]
    if str(fields.get("model_type")).startswith(_LAYERED_FAMILIES):
        layers += [FULL, SLIDING]
    return override({name: {} for name in layers}, fields, stated)


def override(parameters: Fields, fields: Fields, changes: Fields) -> Fields:
    """Applies the rotary keys of `changes` to the `parameters` of a model with these `fields`.

    Where layer types differ, a setting that names none is for full attention, as in transformers 4.
    """
    layered = is_layered(parameters)
    by_type = parameters if layered else {FULL: parameters}
    layers = {name: dict(layer) for name, layer in by_type.items() if isinstance(layer, dict)}
    main = [FULL] if FULL in layers else list(layers)

    def change(names: list[str], settings: Fields | None) -> None:
        for name in names:
            if name not in layers:
                raise ConfigError(
                    f"hf_overrides sets rotary parameters for {name!r} layers, but the model has "
                    f"them {'for ' + ', '.join(layers) if layered else 'once, for all layers'}."
                )
            layers[name] = _changed(layers[name], settings)

    for key, parameter in _GLOBAL_KEYS.items():
        if key in changes:
            change(main if parameter == "rope_theta" else list(layers), {parameter: changes[key]})
    for key in _SLIDING_THETAS:
        if key in changes and SLIDING in layers:
            change([SLIDING], {"rope_theta": changes[key]})
    for section in (changes[key] for key in SECTIONS if key in changes):
        layer_types = _layer_types(section or {})
        for name in layer_types:
            change([name], section[name])
        if not layer_types:
            change(main, section)
    for name in main:  # Phi-3 keeps the original length at the top, where it takes precedence
        if original := changes.get(ORIGINAL_LENGTH):
            layers[name][ORIGINAL_LENGTH] = original
        elif original := fields.get(ORIGINAL_LENGTH):
            layers[name].setdefault(ORIGINAL_LENGTH, original)
    for layer in layers.values():
        layer.setdefault("rope_type", "default")
        if fields.get("model_type") == "phi3" and layer["rope_type"] in ("su", "yarn"):
            layer["rope_type"] = "longrope"
    return parameters | layers if layered else layers[FULL]


def _layer_types(section: Fields) -> list[str]:
    return [name for name, value in section.items() if isinstance(value, dict)]


def _changed(layer: Fields, settings: Fields | None) -> Fields:
    """Settings that name a type replace the scaling, and so does null. Others only adjust it."""
    given = dict(settings or {"rope_type": "default"})
    older_name = given.pop("type", None)
    if kind := given.pop("rope_type", None) or older_name:
        layer = {name: layer[name] for name in _UNSCALED if name in layer}
        layer["rope_type"] = str(kind)
    return {name: value for name, value in (layer | given).items() if value is not None}
