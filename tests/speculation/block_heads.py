"""Random DFlash and DSpark heads in the published layouts, and their logits from transformers.

transformers has DFlash's layers as Muse Glimmer's assistant, which differs in two tensors' names.
"""

import functools
import json

import torch
from safetensors.torch import save_file

from tests.speculation.heads import EPS, HEAD_DIM, HEADS, HIDDEN, INNER, KV_HEADS, THETA, VOCAB

MASK, RANK, WINDOW, BLOCK_SIZE = 1001, 32, 9, 4
FULL, SLIDING = "full_attention", "sliding_attention"
_SIZES = {
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "rms_norm_eps": EPS,
}


class RandomBlockHead:
    def __init__(
        self,
        method,
        taps=(1, 2),
        kinds=(FULL, FULL),
        causal=(),
        anchor_drafts=None,
        draft_vocab_size=None,
    ):
        """`taps` count the target's layers before each state. `causal` lists kinds of layer."""
        self.method, self.taps, self.kinds, self.causal = method, taps, list(kinds), causal
        self.anchor_drafts = method == "dspark" if anchor_drafts is None else anchor_drafts
        self._draft_vocab_size = draft_vocab_size

    @functools.cached_property
    def network(self):
        from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel

        config = MuseGlimmerAssistantConfig(
            **_SIZES,
            num_hidden_layers=len(self.kinds),
            layer_types=self.kinds,
            target_layer_ids=list(self.taps),
            rope_parameters={"rope_type": "default", "rope_theta": THETA},
            attn_implementation="eager",
        )
        network = MuseGlimmerAssistantModel(config).eval()
        shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
        network.load_state_dict(_random(shapes, seed=1))
        return network

    @functools.cached_property
    def tensors(self):
        shapes, size = {}, self._draft_vocab_size
        if size:
            shapes = {"embed_tokens.weight": (VOCAB, HIDDEN), "lm_head.weight": (size, HIDDEN)}
        if self.method == "dspark":
            shapes["markov_head.markov_w1.weight"] = VOCAB, RANK
            shapes["markov_head.markov_w2.weight"] = size or VOCAB, RANK
            shapes["confidence_head.proj.weight"] = 1, HIDDEN + RANK
        tensors = _random(shapes, seed=2)
        if size:
            order = torch.randperm(VOCAB, generator=torch.Generator().manual_seed(3))
            kept = order[:size].sort().values
            tensors["d2t"] = kept - torch.arange(size)
            tensors["t2d"] = torch.isin(torch.arange(VOCAB), kept)
        for name, tensor in self.network.state_dict().items():
            tensors[name.removeprefix("encoder.").replace("output_norm_enc", "hidden_norm")] = (
                tensor
            )
        return tensors

    def write(self, folder, layout="original", **overrides):
        layer = _SIZES | {
            "model_type": "qwen3",
            "vocab_size": VOCAB,
            "num_hidden_layers": len(self.kinds),
            "layer_types": self.kinds,
            "sliding_window": WINDOW,
            "max_position_embeddings": 32,
            "rope_theta": THETA,
        }
        config = {"block_size": BLOCK_SIZE, "draft_vocab_size": self._draft_vocab_size}
        if self.method == "dspark":
            config |= {"markov_rank": RANK, "enable_confidence_head": True}
        own = {"mask_token_id": MASK, "target_layer_ids": [tap - 1 for tap in self.taps]}
        if layout == "speculators":
            config |= {
                "speculators_model_type": self.method,
                "transformer_layer_config": layer,
                "aux_hidden_state_layer_ids": self.taps,
                "mask_token_id": MASK,
                "sample_from_anchor": self.anchor_drafts,
                "sliding_window_non_causal": not self.causal,
            }
        elif self.method == "dspark":
            config |= layer | own | {"architectures": ["Qwen3DSparkModel"]}
        else:
            config |= layer | {"architectures": ["DFlashDraftModel"], "dflash_config": own}
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config | overrides))
        save_file(self.tensors, folder / "model.safetensors")
        return str(folder)

    @torch.no_grad()
    def logits(self, target, token_ids, drafts):
        """For each of `drafts`, given the ones before it. `target` is a transformers model."""
        tensors, ends = self.tensors, []
        with target.model.norm.register_forward_pre_hook(lambda _, inputs: ends.extend(inputs)):
            found = target.model(torch.tensor([token_ids[:-1]]), output_hidden_states=True)
        streams = [*found.hidden_states[:-1], *ends]  # its last one is normed
        block = [token_ids[-1]] + [MASK] * (len(drafts) - self.anchor_drafts)
        embedding = tensors.get("embed_tokens.weight", target.model.embed_tokens.weight)
        states = self.network(
            noise_embeds=embedding[None, block],
            context_hidden_states=torch.cat([streams[tap] for tap in self.taps], -1),
            attention_mask=self._masks(len(token_ids) - 1, len(block)),
            use_cache=False,
        ).last_hidden_state[0, -len(drafts) :]
        logits = states @ tensors.get("lm_head.weight", target.lm_head.weight).T
        if self.method == "dspark":
            previous = tensors["markov_head.markov_w1.weight"][[token_ids[-1], *drafts[:-1]]]
            logits += previous @ tensors["markov_head.markov_w2.weight"].T
        if "t2d" not in tensors:
            return logits
        whole = torch.full((len(drafts), VOCAB), -torch.inf)
        whole[:, tensors["t2d"]] = logits
        return whole

    def _masks(self, context, size):
        back = torch.arange(context, context + size)[:, None] - torch.arange(context + size)
        masks = {}
        for kind, reach in ((FULL, torch.inf), (SLIDING, WINDOW)):
            hidden = (back >= reach) | ((back < 0) & (kind in self.causal))
            masks[kind] = torch.where(hidden, -torch.inf, 0.0)[None, None]
        return masks


def _random(shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(shape, generator=generator) * shape[1] ** -0.5
        if len(shape) == 2
        else torch.rand(shape, generator=generator) + 0.5
        for name, shape in shapes.items()
    }
