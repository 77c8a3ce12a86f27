"""`Conversion`: the steps that most architectures share in undoing llama.cpp's converter."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from paceline.config.gguf.header import Header, StoredTensor
from paceline.config.gguf.views import Renamer, View

# Fields of config.json, and the keys that hold them, less the architecture's name.
_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "is_causal": "attention.causal",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_YARN_KEYS = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
}


class Conversion:
    """An architecture's function fills in `fields`, which are config.json's, and `views`."""

    def __init__(self, header: Header, stored: Mapping[str, StoredTensor]) -> None:
        self._header, self._stored = header, stored
        self._architecture = header["general.architecture"]
        self.views: dict[str, View] = {}
        self.top = Renamer(stored, self.views, "", "")
        listed = self["block_count"]
        count = listed - self.get("nextn_predict_layers", 0)  # the last are an MTP head's
        if not 0 < count <= listed <= len(stored):
            raise ValueError(f"it has too few tensors for {listed} blocks")
        self.blocks = [
            Renamer(stored, self.views, f"blk.{i}.", f"model.layers.{i}.") for i in range(count)
        ]
        drafting = tuple(f"blk.{index}." for index in range(count, listed))
        self._used = {name for name in stored if name.startswith(drafting)}
        self.fields: dict[str, Any] = {
            "num_hidden_layers": count,
            "vocab_size": self.top.shape("token_embd.weight")[0],
            "tie_word_embeddings": "output.weight" not in self.top,
            "attention_bias": self.has("attn_q.bias"),
        }
        self.copy(**_KEYS)
        self.fields.setdefault("num_key_value_heads", self.fields["num_attention_heads"])
        self.fields["rope_parameters"] = self.rope = self._read_rope()

    def get(self, key: str, default: Any = None) -> Any:
        return self._header.get(f"{self._architecture}.{key}", default)

    def __getitem__(self, key: str) -> Any:
        return self._header[f"{self._architecture}.{key}"]

    @property
    def head_dim(self) -> int:
        fields = self.fields
        return int(fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"])

    def has(self, tensor: str) -> bool:
        return any(tensor in block for block in self.blocks)

    def shape(self, tensor: str) -> tuple[int, ...]:
        """In the first block that has it."""
        return next((b for b in self.blocks if tensor in b), self.blocks[0]).shape(tensor)

    def read(self, tensor: str) -> list[float]:
        """The values of a tensor that holds settings, and not weights."""
        self._used.add(tensor)
        return list(self._stored[tensor].floats().ravel().tolist())

    def unused(self) -> list[str]:
        used = self._used | {one.name for view in self.views.values() for one in view.sources}
        return sorted(self._stored.keys() - used)

    def copy(self, **keys: str) -> None:
        """Set fields from the file's keys. Of a list with a size for each block, the largest."""
        for field, key in keys.items():
            if (value := self.get(key)) is not None:
                self.fields[field] = max(value) if isinstance(value, list) else value

    def convert_to(self, model_type: str, offset: float = 0.0, /, **modules: str) -> None:
        """Set the model's type, and name each module as Llama does, but for `modules`."""
        self.fields["model_type"] = model_type
        ends = {
            "token_embd": "model.embed_tokens",
            "output_norm": "model.norm",
            "output": "lm_head",
        }
        self.top.modules(offset, **{old: modules.pop(old, new) for old, new in ends.items()})
        for block in self.blocks:
            block.modules(offset, **{old: new for old, new in (_MODULES | modules).items() if new})

    def experts(
        self, up: str = "mlp.experts.gate_up_proj", down: str = "mlp.experts.down_proj"
    ) -> None:
        for block in self.blocks:
            block.rows(up, "ffn_gate_exps.weight", "ffn_up_exps.weight")
            block.rows(up, "ffn_gate_up_exps.weight")
            block.rows(down, "ffn_down_exps.weight")

    def pair_halves(self, at: str = "self_attn") -> None:
        """Undo the converter's reordering, which interleaves the two halves of each head."""
        heads = {"q": self.fields["num_attention_heads"], "k": self.fields["num_key_value_heads"]}
        for name, count in heads.items():
            if not self.has(f"attn_{name}.weight"):
                continue
            order = np.arange(self.shape(f"attn_{name}.weight")[0]).reshape(count, -1, 2).mT.ravel()
            for block in self.blocks:
                old, new = f"attn_{name}", f"{at}.{name}_proj"
                block.rows(f"{new}.weight", f"{old}.weight", order=order)
                block.vector(f"{new}.bias", f"{old}.bias", edit=lambda x, o=order: x[o])  # type: ignore[misc]

    def rotate_part(self) -> None:
        # The share is a little high, so that its product with the width does not round down.
        share = self["rope.dimension_count"] / self.head_dim
        self.rope["partial_rotary_factor"] = min(share * (1 + 1e-9), 1.0)

    def layer_types(self, marker: str, kind: str) -> None:
        """Blocks that have the tensor `marker` are of this `kind`, and the others attend."""
        self.fields["layer_types"] = [
            kind if marker in block else "full_attention" for block in self.blocks
        ]

    def _read_rope(self) -> dict[str, Any]:
        rope = {"rope_type": "default", "rope_theta": self.get("rope.freq_base", 1e4)}
        kind, factor = self.get("rope.scaling.type"), self.get("rope.scaling.factor")
        if "rope_factors_long.weight" in self.top:
            return rope | {
                "rope_type": "longrope",
                "short_factor": self.read("rope_factors_short.weight"),
                "long_factor": self.read("rope_factors_long.weight"),
                "attention_factor": self.get("rope.scaling.attn_factor"),
                "original_max_position_embeddings": self["rope.scaling.original_context_length"],
            }
        if "rope_freqs.weight" in self.top:  # Llama 3's scaling, as a divisor for each pair
            divisors = self.read("rope_freqs.weight")
            factors = {"short_factor": divisors, "long_factor": divisors, "attention_factor": 1.0}
            return rope | {"rope_type": "longrope"} | factors
        if kind == "yarn":
            stated = {name: self.get(key) for name, key in _YARN_KEYS.items()}
            return rope | {"rope_type": kind} | {k: v for k, v in stated.items() if v is not None}
        factor = factor or self.get("rope.scale_linear")  # as the first files have it
        if kind == "none" or (kind in (None, "linear") and not factor):
            return rope
        return rope | {"rope_type": kind or "linear", "factor": factor}


def shared_expert(at: str) -> dict[str, str]:
    return {f"ffn_{name}_shexp": f"{at}.{name}_proj" for name in ("gate", "up", "down")}


def dense_blocks(model: Conversion) -> list[int]:
    return [index for index, block in enumerate(model.blocks) if "ffn_down.weight" in block]


def qwen_experts(model: Conversion) -> None:
    model.experts()
    model.fields["moe_intermediate_size"] = model.shape("ffn_down_exps.weight")[2]
    if model.has("ffn_up_shexp.weight"):
        model.fields["shared_expert_intermediate_size"] = model.shape("ffn_up_shexp.weight")[0]
    gate = "mlp.shared_expert_gate.weight", (1, model.fields["hidden_size"])
    for block in model.blocks:
        block.modules(0.0, **shared_expert("mlp.shared_expert"))
        block.computed(*gate, np.asarray, "ffn_gate_inp_shexp.weight")


def route_as_deepseek(model: Conversion, router: str) -> None:
    for block in model.blocks:
        block.vector(f"{router}.e_score_correction_bias", "exp_probs_b.bias")
    model.fields |= {
        "first_k_dense_replace": len(dense_blocks(model)),
        "n_shared_experts": model.get("expert_shared_count", 0),
        "n_group": model.get("expert_group_count") or 1,
        "topk_group": model.get("expert_group_used_count") or model.get("expert_group_count") or 1,
        "norm_topk_prob": model.get("expert_weights_norm", False),
        "routed_scaling_factor": model.get("expert_weights_scale") or 1.0,
    }
