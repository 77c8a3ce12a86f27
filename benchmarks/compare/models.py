"""What the engines load: a real model, or a shape from shapes.toml with random weights."""

import json
import tomllib
from copy import deepcopy
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from paceline.config.files import ModelFiles
from paceline.config.gguf.names import parse_name

SHAPES = tomllib.loads(Path(__file__).with_name("shapes.toml").read_text())
_MAX_CONTEXT = 32_768


@dataclass(frozen=True)
class Model:
    name: str
    folder: Path  # or a GGUF file
    config: dict[str, Any]  # the language model's part of config.json
    has_weights: bool
    vllm_options: dict[str, Any]

    @property
    def context(self) -> int:
        return min(self.config.get("max_position_embeddings", _MAX_CONTEXT), _MAX_CONTEXT)

    @property
    def options(self) -> dict[str, Any]:
        """For `LLM`. The seed is fixed so that two checkouts draw the same random weights."""
        options = {"skip_tokenizer_init": True, "max_model_len": self.context, "seed": 0}
        options |= {"model": str(self.folder), "enable_prefix_caching": True}
        return options if self.has_weights else options | {"load_format": "dummy"}

    @property
    def cache_bytes_per_token(self) -> int:
        """In 16 bits, if every layer keeps keys and values, or a latent, for every token."""
        config, heads = self.config, self.config["num_attention_heads"]
        if rank := config.get("kv_lora_rank"):
            row = rank + config["qk_rope_head_dim"] + config.get("index_head_dim", 0)
            return 2 * config["num_hidden_layers"] * row
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        return 4 * config["num_hidden_layers"] * config.get("num_key_value_heads", heads) * head_dim


def find_model(name: str, scratch: Path, layers: int | None = None) -> Model:
    """`name` is a shape, a folder, a hub model or in GGUF. With `layers`, its weights are random.

    The config.json of a model with random weights is written to a new folder under `scratch`.
    """
    label = Path(name).name
    if name not in SHAPES and parse_name(name):
        return _find_gguf(name, layers)
    if name in SHAPES:
        whole = _read_shape(name)
    else:
        folder = download(name)
        whole = read_config(folder)
    config, vllm_options = whole.get("text_config", whole), whole.pop("vllm_options", {})
    if name not in SHAPES and not layers and any(folder.glob("*.safetensors")):
        return Model(label, folder, config, True, vllm_options)

    if layers:
        label, config["num_hidden_layers"] = f"{label}-{layers}L", layers
    count = config["num_hidden_layers"]
    if "layer_types" in config:  # a shape gives one period of the list
        config["layer_types"] = list(islice(cycle(config["layer_types"]), count))
    if "hybrid_override_pattern" in config:
        config["hybrid_override_pattern"] = config["hybrid_override_pattern"][:count]
    if kept := whole.get("quantization_config", {}).get("modules_to_not_convert"):
        kept[:] = dict.fromkeys(x.replace("{layer}", str(n)) for x in kept for n in range(count))
    folder = scratch / label
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(whole))
    return Model(label, folder, config, False, vllm_options)


def _find_gguf(name: str, layers: int | None) -> Model:
    """Every engine gets this same file. Of a split model, that is the first part."""
    if layers:
        raise ValueError("a GGUF file cannot lose layers")
    files = ModelFiles(name)
    return Model(Path(name).name, files.gguf.paths[0], files.read_json("config.json"), True, {})


def download(name: str) -> Path:
    """A hub model's folder. `name` may be a folder already."""
    if Path(name).is_dir():
        return Path(name).resolve()
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


def read_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_bytes())


def _read_shape(name: str) -> dict[str, Any]:
    shape = deepcopy(SHAPES[name])
    base = _read_shape(shape.pop("like")) if "like" in shape else {"dtype": "bfloat16"}
    return base | shape
