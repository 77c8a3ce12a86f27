"""gpt-oss: attention sinks, alternating windows, and experts with biases and a clamped gate."""

import torch

from paceline.models.decoder import Decoder
from paceline.models.families.llama import llama_block
from paceline.models.layers import Experts, Norm, Router, Scope
from paceline.models.layers.attention import read_window
from paceline.models.loading.loader import Loader
from paceline.models.loading.shard import Cut, as_slice, scaled
from paceline.platforms.mixture import Mixture
from paceline.platforms.tensors import ClampedGate

_DEFAULTS = {
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_experts_per_tok": 4,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(model: Scope) -> Decoder:
    model = model.with_defaults(**_DEFAULTS).with_default_rope(_YARN)
    blocks = [
        llama_block(at, _Experts, sinks="sinks", window=read_window(at, at.index % 2 == 0))
        for at in model.blocks()
    ]
    return Decoder(model, blocks)


class _Experts(Experts):
    """Gate and up rows alternate, and matrices of floats are stored as [inputs, outputs]."""

    def __init__(self, at: Scope, norm: Norm) -> None:
        limit, slope = at.config.number("swiglu_limit", 7), at.config.number("swiglu_alpha", 1.702)
        router = Router(at / "router", renormalize=True, bias=True)
        super().__init__(at, norm, router, activation=ClampedGate(limit, limit, slope, offset=1.0))

    def read(self, loader: Loader) -> Mixture:
        up, down = (f"{self.sources[0]}.experts.{name}" for name in ("gate_up_proj", "down_proj"))
        count, width, inner, held = self.router.count, self.width, self.inner, self.held
        rows = scaled(self.columns, 2)
        gates_first = torch.arange(len(rows), device=loader.ops.load_device).view(-1, 2).T.flatten()
        up_cut, down_cut = Cut((rows,), range(width)), Cut((range(width),), self.columns)
        ups = loader.matrices(up, (count, 2 * inner, width), held, up_cut, transposed=True)
        ups = [matrix[gates_first] for matrix in ups]
        downs = loader.matrices(down, (count, width, inner), held, down_cut, transposed=True)
        own = as_slice(held)
        up_biases = loader.tensor(f"{up}_bias", count, 2 * inner, window=(own, as_slice(rows)))
        down_biases = None
        if self.columns.start == 0:  # of ranks that add up an expert's results, the first
            down_biases = loader.tensor(f"{down}_bias", count, width, window=(own,))
        router = self.router.read(loader)
        return Mixture(router, ups, downs, self.activation, up_biases[:, gates_first], down_biases)
