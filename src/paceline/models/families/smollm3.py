"""SmolLM3: some layers rotate nothing."""

from dataclasses import replace

from paceline.config import ModelConfig
from paceline.models.layout import Layout, common_layout


def smollm3(config: ModelConfig) -> Layout:
    config = config.with_defaults(rope_theta=2e6, num_key_value_heads=4, tie_word_embeddings=True)
    layout, interval = common_layout(config), config.size("no_rope_layer_interval", 4)
    count = len(layout.layers)
    # Despite its name, the list has 1 for the layers that do rotate.
    rotates = config.integers("no_rope_layers", [(index + 1) % interval for index in range(count)])
    if len(rotates) < count:
        raise config.bad_field("no_rope_layers", rotates, f"a list of {count}")
    if config.get("use_sliding_window"):
        layout = layout.with_windows(config, lambda index: not rotates[index])
    return layout.with_layers(
        lambda index, layer: layer if rotates[index] else replace(layer, rotary=None)
    )
