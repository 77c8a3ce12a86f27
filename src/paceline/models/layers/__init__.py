"""The layers that families are made of. They declare their weights and caches, and read none."""

from paceline.models.layers.attention import Attention, Gate
from paceline.models.layers.base import Block, Forward, KvCache, Layer, Scope, Weight
from paceline.models.layers.experts import Experts
from paceline.models.layers.feed_forward import Mlp
from paceline.models.layers.latent import LatentAttention
from paceline.models.layers.recurrent import GatedDeltaNet, Mamba2, ShortConv
from paceline.models.layers.router import Router, grouped_router
from paceline.models.layers.weights import Linear, Norm, Table

__all__ = [
    "Attention",
    "Block",
    "Experts",
    "Forward",
    "Gate",
    "GatedDeltaNet",
    "KvCache",
    "LatentAttention",
    "Layer",
    "Linear",
    "Mamba2",
    "Mlp",
    "Norm",
    "Router",
    "Scope",
    "ShortConv",
    "Table",
    "Weight",
    "grouped_router",
]
