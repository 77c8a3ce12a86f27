"""Random EAGLE heads in the published layouts, and a forward pass for them with no cache."""

import json

import torch
from safetensors.torch import save_file
from torch.nn import functional

VOCAB, HIDDEN, INNER, LAYERS = 1003, 64, 96, 7
HEADS, KV_HEADS, HEAD_DIM, THETA, EPS = 4, 2, 16, 3000.0, 1e-5
DRAFT_VOCAB = 900


class RandomHead:
    """`extras` are optional tensors, by name, and `fields` go into config.json."""

    def __init__(self, method, extras=(), layers=1, **fields):
        self.method, self.layers, self.fields = method, layers, fields
        self.taps = fields.get("eagle_aux_hidden_state_layer_ids", [2, LAYERS // 2, LAYERS - 3])
        streams, is_third = len(self.taps) * HIDDEN, method == "eagle3"
        shapes = {"fc.weight": (HIDDEN, streams if is_third else 2 * HIDDEN)}
        for number in range(layers):
            shapes |= _layer_shapes(f"layers.{number}.", is_third and number == 0)
        if is_third:
            shapes |= {"norm.weight": (HIDDEN,), "layers.0.hidden_norm.weight": (HIDDEN,)}
            shapes["lm_head.weight"] = fields.get("draft_vocab_size", VOCAB), HIDDEN
        else:
            del shapes["layers.0.input_layernorm.weight"]
        sizes = {"embed_tokens.weight": (VOCAB, HIDDEN), "input_norm.weight": (streams,)}
        shapes |= {name: sizes.get(name, (HIDDEN,)) for name in extras}
        generator = torch.Generator().manual_seed(1)
        self.tensors = {
            name: torch.randn(shape, generator=generator) * shape[1] ** -0.5
            if len(shape) == 2
            else torch.rand(shape, generator=generator) + 0.5
            for name, shape in shapes.items()
        }
        if size := fields.get("draft_vocab_size"):
            kept = torch.randperm(VOCAB, generator=generator)[:size].sort().values
            self.tensors["d2t"] = kept - torch.arange(size)
            self.tensors["t2d"] = torch.isin(torch.arange(VOCAB), kept)

    def write(self, folder, layout="original", **overrides):
        layer = {
            "model_type": "llama",
            "vocab_size": VOCAB,
            "hidden_size": HIDDEN,
            "intermediate_size": INNER,
            "num_hidden_layers": self.layers,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "max_position_embeddings": 32,  # published heads state less than they are used for
            "rope_theta": THETA,
            "rms_norm_eps": EPS,
        }
        renames = {"layers.0.": "midlayer."} if self.method == "eagle3" else {}
        config = layer | self.fields | {"architectures": ["LlamaForCausalLM"]}
        if layout == "speculators":
            renames = {}
            if self.method == "eagle":
                renames = {"layers.0.": "transformer.", "fc.": "fusion_fc."}
            config = {
                "speculators_model_type": self.method,
                "transformer_layer_config": layer,
                "speculators_config": {"proposal_methods": [{"speculative_tokens": 3}]},
            }
            if not self.fields.get("norm_before_residual"):  # here it is on unless stated
                config["norm_before_residual"] = False
            config |= {k: v for k, v in self.fields.items() if k != "norm_before_residual"}
        tensors = self.tensors
        for old, new in renames.items():
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config | overrides))
        if (layout, self.method) == ("original", "eagle"):
            torch.save(tensors, folder / "pytorch_model.bin")
        else:
            save_file(tensors, folder / "model.safetensors")
        return str(folder)

    @torch.no_grad()
    def logits(self, target, token_ids, drafts):
        """For each of `drafts`, given the ones before it. `target` is a transformers model."""
        streams = target.model(torch.tensor([token_ids[:-1]]), output_hidden_states=True)
        streams = [stream[0] for stream in streams.hidden_states]
        states = streams[-1] if self.method == "eagle" else self._fuse(streams)
        embedding = self.tensors.get("embed_tokens.weight", target.model.embed_tokens.weight)
        found = []
        for depth in range(len(drafts)):
            last = self._run(embedding[[*token_ids[1:], *drafts[:depth]]], states)[-1:]
            normed = self._norm(self._norm(last, "norm"), "pre_lm_head_layernorm")
            found.append(normed @ self.tensors.get("lm_head.weight", target.lm_head.weight).T)
            states = torch.cat([states, normed if self.fields.get("norm_output") else last])
        if "d2t" not in self.tensors:
            return torch.cat(found)
        whole = torch.full((len(found), VOCAB), -torch.inf)
        whole[:, self.tensors["t2d"]] = torch.cat(found)
        return whole

    def _fuse(self, streams):
        tapped = [self._norm(streams[n], f"fc_norm.{i}") for i, n in enumerate(self.taps)]
        return self._linear(self._norm(torch.cat(tapped, 1), "input_norm"), "fc")

    def _run(self, embedded, states):
        if self.method == "eagle":
            embedded = self._norm(embedded, "embedding_layernorm")
            x = self._linear(torch.cat([embedded, states], 1), "fc")
            inputs = self._norm(x, "layers.0.input_layernorm")
        else:
            normed = self._norm(states, "layers.0.hidden_norm")
            x = normed if self.fields.get("norm_before_residual") else states
            inputs = torch.cat([self._norm(embedded, "layers.0.input_layernorm"), normed], 1)
        for number in range(self.layers):
            at = f"layers.{number}."
            inputs = self._norm(x, at + "input_layernorm") if number else inputs
            x = x + self._attend(inputs, at + "self_attn.")
            normed = self._norm(x, at + "post_attention_layernorm")
            gate, up = (self._linear(normed, f"{at}mlp.{name}_proj") for name in ("gate", "up"))
            x = x + self._linear(functional.silu(gate) * up, at + "mlp.down_proj")
        return x

    def _attend(self, x, at):
        q, k, v = (
            self._linear(x, f"{at}{name}_proj").unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)
            for name in "qkv"
        )
        angles = torch.outer(torch.arange(len(x)), THETA ** -(torch.arange(0, 1, 2 / HEAD_DIM)))
        turned = [torch.complex(*y.chunk(2, -1)) * torch.exp(1j * angles) for y in (q, k)]
        q, k = (torch.cat([y.real, y.imag], -1) for y in turned)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self._linear(mixed.transpose(0, 1).flatten(1), at + "o_proj")

    def _linear(self, x, name):
        weight, bias = self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias")
        return functional.linear(x, weight, bias)

    def _norm(self, x, name):
        """A norm that the head does not have is left out."""
        gain = self.tensors.get(f"{name}.weight")
        return x if gain is None else functional.rms_norm(x, gain.shape, gain, EPS)


def _layer_shapes(at, has_joined_inputs):
    inputs, keys = HIDDEN * (1 + has_joined_inputs), KV_HEADS * HEAD_DIM
    shapes = {
        "self_attn.q_proj": (HIDDEN, inputs),
        "self_attn.k_proj": (keys, inputs),
        "self_attn.v_proj": (keys, inputs),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
        "mlp.gate_proj": (INNER, HIDDEN),
        "mlp.up_proj": (INNER, HIDDEN),
        "mlp.down_proj": (HIDDEN, INNER),
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
    }
    return {f"{at}{name}.weight": shape for name, shape in shapes.items()}
