"""Merges `hf_overrides` into config.json, in whichever spelling each of the two is written.

transformers 4 and 5 give several settings different names and places. An override must replace
the file's value under all of its names, or the file could win. `rope.py` does the same for the
rotary settings, which are left alone here.
"""

from typing import Any

from paceline.config import rope

Fields = dict[str, Any]

# Names for one setting. The first is the one that model code reads.
_SYNONYMS = (
    ("dtype", "torch_dtype"),
    ("hidden_size", "n_embd", "d_model"),
    ("num_attention_heads", "n_head", "n_heads"),
    ("num_hidden_layers", "n_layer", "n_layers"),
    (
        "max_position_embeddings",
        "n_positions",
        "max_seq_len",
        "max_target_positions",
        "model_max_length",
    ),
    ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
)
# transformers 5 saves each of these beside the settings that it computed it from, and then
# prefers it. When one of those settings is overridden, the saved result is stale.
_COMPUTED_FROM = {
    "layer_types": (
        "use_sliding_window",
        "max_window_layers",
        "sliding_window_pattern",
        "no_rope_layer_interval",
    ),
    "no_rope_layers": ("no_rope_layer_interval",),
    "id2label": ("num_labels",),
    "label2id": ("num_labels",),
}
_PER_LAYER_LISTS = ("layer_types", "mlp_layer_types", "no_rope_layers")
# Of a multimodal model, these describe the whole and not its text tower.
_OUTER = ("model_type", "architectures", "auto_map", "vision_config")


def merge(stored: Fields, overrides: Fields) -> Fields:
    """The file with its overrides, in the file's own layout."""
    outer = {name: value for name, value in overrides.items() if name != "text_config"}
    if not (text := stored.get("text_config")):
        return _replace(stored, outer | (overrides.get("text_config") or {}))
    return _replace(stored, outer) | {"text_config": _replace(text, for_text(overrides))}


def for_text(overrides: Fields) -> Fields:
    """The overrides of the text tower, which may be given at the top or under `text_config`."""
    outer = {k: v for k, v in overrides.items() if k not in (*_OUTER, "text_config")}
    return outer | (overrides.get("text_config") or {})


def canonical(stored: Fields, overrides: Fields) -> Fields:
    """The text model's fields with their overrides: flat, and spelled as transformers 5 does."""
    fields = merge(stored, overrides)
    for name, value in (fields.pop("text_config", None) or {}).items():
        outer_wins = name == "eos_token_id" or value is None
        if name == "tie_word_embeddings":  # the whole owns the head, so either may tie it
            outer_wins |= bool(fields.get(name))
        if name in ("model_type", "eos_token_id"):
            fields[f"text_{name}"] = value
        if name not in _OUTER and not (outer_wins and fields.get(name) is not None):
            fields[name] = value
    for names in _SYNONYMS:
        if stated := [fields[name] for name in names if fields.get(name) is not None]:
            fields[names[0]] = stated[0]
    parameters = rope.override(rope.read(fields), fields, for_text(overrides))
    fields = {name: value for name, value in fields.items() if name not in rope.KEYS}
    return fields | {"rope_parameters": parameters}


def _replace(stored: Fields, overrides: Fields) -> Fields:
    fields = dict(stored)
    for result, sources in _COMPUTED_FROM.items():
        if any(name in overrides and overrides[name] != stored.get(name) for name in sources):
            fields.pop(result, None)
    for name, value in overrides.items():
        if name in rope.KEYS:
            continue
        if _is_sub_config(name, stored.get(name)) and isinstance(value, dict):
            value = stored[name] | value
        names = next((names for names in _SYNONYMS if name in names), ())
        fields |= {other: value for other in names if other in stored} | {name: value}
    count = overrides.get("num_hidden_layers")
    for name in _PER_LAYER_LISTS:
        if type(count) is int and isinstance(fields.get(name), list):
            fields[name] = fields[name][:count]
    return fields


def _is_sub_config(name: str, value: object) -> bool:
    """Whether an override changes only the keys that it gives, as for `vision_config`."""
    return isinstance(value, dict) and name.endswith("_config") and name != "quantization_config"
