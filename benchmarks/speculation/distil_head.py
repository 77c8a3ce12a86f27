"""An EAGLE-3 head in plain PyTorch, and an optimizer, for distil_eagle3.py to train it with."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional


def _linears(**shapes):
    return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.head_dim, self.theta = config.head_dim, config.rope_parameters["rope_theta"]
        keys = config.num_key_value_heads * self.head_dim
        self.self_attn = _linears(
            q_proj=(2 * width, width),
            k_proj=(2 * width, keys),
            v_proj=(2 * width, keys),
            o_proj=(width, width),
        )
        self.mlp = _linears(
            gate_proj=(width, inner), up_proj=(width, inner), down_proj=(inner, width)
        )
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = (
            nn.RMSNorm(width, config.rms_norm_eps) for _ in range(3)
        )

    def forward(self, embedded, state, earlier):
        """`earlier` has the keys and values of each pass before this one, and gains this one's."""
        attention, mlp = self.self_attn, self.mlp
        joined = torch.cat([self.input_layernorm(embedded), self.hidden_norm(state)], -1)
        q, k, v = (
            attention[name](joined).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        earlier.append((self._rotate(k), v))
        keys, values = (torch.cat(parts, 2) for parts in zip(*earlier, strict=True))
        mask = _draft_mask(state.shape[1], len(earlier) - 1)
        mixed = functional.scaled_dot_product_attention(
            self._rotate(q), keys, values, mask, enable_gqa=True
        )
        x = state + attention.o_proj(mixed.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(x)
        return x + mlp.down_proj(functional.silu(mlp.gate_proj(normed)) * mlp.up_proj(normed))

    def _rotate(self, x):
        speeds = self.theta ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
        angles = torch.arange(x.shape[2])[:, None] * speeds
        cos, sin, (first, second) = angles.cos(), angles.sin(), x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _draft_mask(length, depth):
    """A token `depth` into a draft sees the target's states before it, and the draft's own."""
    behind = torch.arange(length)[:, None] - torch.arange(length)
    context = (behind >= depth) | (torch.arange(length) == 0)
    return torch.cat([context, *(behind == depth - step for step in range(1, depth + 1))], 1)


class Head(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.fc = nn.Linear(3 * config.hidden_size, config.hidden_size, bias=False)
        self.midlayer = Layer(config)
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, streams, embedded, depth):
        """The normed states of `depth` passes. Each pass reads the last one's, a position later."""
        state, earlier = self.fc(streams), []
        for _ in range(depth):
            state = self.midlayer(embedded, state, earlier)
            yield self.norm(state)
            state = torch.cat([state[:, :1], state[:, :-1]], 1)

    def save(self, folder: Path, stream_scales, embedding, vocabulary):
        """In the original layout. The streams' standardisation goes into fc."""
        tensors = self.state_dict() | {"lm_head.weight": embedding[vocabulary]}
        tensors["fc.weight"] = tensors["fc.weight"] / stream_scales
        tensors = {name: tensor.bfloat16().contiguous() for name, tensor in tensors.items()}
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))
        tensors["t2d"] = torch.isin(torch.arange(len(embedding)), vocabulary)
        folder.mkdir(exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        fields = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "num_hidden_layers": 1,
            "draft_vocab_size": len(vocabulary),
            "tie_word_embeddings": False,
        }
        (folder / "config.json").write_text(json.dumps(self.config.to_dict() | fields, indent=2))


class Muon(torch.optim.Optimizer):
    """In float32. PyTorch's own multiplies in bfloat16, which crawls on most processors."""

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        for matrix in group["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            update = _orthogonalized(matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.05), 0.95))
            matrix *= 1 - group["lr"] * group["weight_decay"]
            matrix -= group["lr"] * 0.2 * max(matrix.shape) ** 0.5 * update  # as large as AdamW's


def _orthogonalized(x):
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalized(x.T).T
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x
