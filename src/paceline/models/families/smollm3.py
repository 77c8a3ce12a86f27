"""SmolLM3: some layers rotate nothing."""

from paceline.models.decoder import Decoder
from paceline.models.families.llama import llama_block, llama_mlp
from paceline.models.layers import Block, Scope
from paceline.models.layers.attention import read_window


def smollm3(model: Scope) -> Decoder:
    model = model.with_defaults(rope_theta=2e6, num_key_value_heads=4, tie_word_embeddings=True)
    config, count = model.config, model.config.size("num_hidden_layers")
    interval = config.size("no_rope_layer_interval", 4)
    # Despite its name, the list has 1 for the layers that do rotate.
    rotates = config.integers("no_rope_layers", [(index + 1) % interval for index in range(count)])
    if len(rotates) < count:
        raise config.bad_field("no_rope_layers", rotates, f"a list of {count}")

    def block(at: Scope) -> Block:
        window = read_window(at, bool(config.get("use_sliding_window")) and not rotates[at.index])
        rotary = "whole" if rotates[at.index] else None
        return llama_block(at, llama_mlp, rotary=rotary, window=window)

    return Decoder(model, map(block, model.blocks()))
