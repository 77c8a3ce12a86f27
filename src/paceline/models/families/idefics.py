"""Idefics 3 and SmolVLM, whose text model is a Llama."""

from paceline.models.decoder import Decoder
from paceline.models.families.llama import llama_block, llama_mlp
from paceline.models.families.multimodal import text_model_type, text_tower
from paceline.models.layers import Scope

_NAMING = text_tower({r"^(model\.)?text_model\.": ""}, ("vision_model.", "connector."))


def idefics3(model: Scope) -> Decoder:
    text_model_type(model, "llama")
    return Decoder(model, [llama_block(at, llama_mlp) for at in model.blocks()], naming=_NAMING)
