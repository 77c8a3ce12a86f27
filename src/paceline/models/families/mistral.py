"""Mistral and Ministral: sliding windows. Ministral 3: scaled queries. Mixtral: experts."""

from functools import partial

from paceline.models.decoder import Decoder
from paceline.models.families.deepseek import mistral4
from paceline.models.families.llama import llama_block
from paceline.models.families.multimodal import TEXT_TOWER, text_model_type
from paceline.models.layers import Experts, Norm, Router, Scope
from paceline.models.layers.attention import read_window, window_size
from paceline.models.layers.rotary import read_query_scales
from paceline.models.loading.checkpoint import Naming


def mistral(model: Scope) -> Decoder:
    model = model.with_defaults(sliding_window=4096, num_key_value_heads=8)
    blocks = [llama_block(at, bias=False, window=read_window(at, True)) for at in model.blocks()]
    return Decoder(model, blocks, naming=TEXT_TOWER)


def ministral3(model: Scope) -> Decoder:
    """Queries grow with each multiple of the original context that their position has passed."""
    model = model.with_defaults(num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5)
    scales = read_query_scales(model.config)
    block = partial(llama_block, bias=False, window=window_size(model), query_scales=scales)
    return Decoder(model, map(block, model.blocks()), naming=TEXT_TOWER)


def mistral3(model: Scope) -> Decoder:
    """The text tower of Mistral Small 3.1 and 3.2, Ministral 3, Medium 3.5 and Small 4."""
    towers = {"mistral": mistral, "ministral": mistral, "ministral3": ministral3}
    towers |= {"mistral4": mistral4}
    return towers[text_model_type(model, *towers)](model)


def mixtral(model: Scope) -> Decoder:
    model = model.with_defaults(
        num_key_value_heads=8, num_experts_per_tok=2, rope_theta=1e6, rms_norm_eps=1e-5
    )

    def experts(at: Scope, norm: Norm) -> Experts:
        at = at.sibling("block_sparse_moe")
        return Experts(at, norm, Router(at / "gate", renormalize=True), separate=("w1", "w3", "w2"))

    blocks = [llama_block(at, experts, bias=False, window=window_size(at)) for at in model.blocks()]
    return Decoder(model, blocks, naming=Naming({r"\.mlp\.": ".block_sparse_moe."}))
