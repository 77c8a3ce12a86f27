"""Small helpers that scripts written for vLLM import."""

import argparse
import gc
import json
import logging
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from paceline.exceptions import ValidationError

if TYPE_CHECKING:
    import torch

    from paceline.text.tokenizer import Tokenizer

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(?:\.([^=\s]+))?(=.*)?", re.S)


class FlexibleArgumentParser(argparse.ArgumentParser):
    """It also takes underscores for dashes, and `--flag.key value` for a key of a JSON object."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words, plain = list(sys.argv[1:] if args is None else args), list[str]()
        objects: dict[str, dict[str, Any]] = {}
        while words and words[0] != "--":
            if not (match := _FLAG.fullmatch(word := words.pop(0))):
                plain.append(word)
                continue
            flag, path, joined = match.groups()
            flag = flag if flag in self._option_string_actions else flag.replace("_", "-")
            if path is None:
                plain.append(flag + (joined or ""))
            elif joined or words:
                value = joined[1:] if joined else words.pop(0)
                self._set_key(objects.setdefault(flag, {}), path.split("."), value)
            else:
                self.error(f"{word} needs a value")
        plain += [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]
        return super().parse_known_args(plain + words, namespace)

    def _set_key(self, target: dict[str, Any], keys: list[str], value: Any) -> None:
        for key in keys[:-1]:
            if not isinstance(target := target.setdefault(key, {}), dict):
                self.error(f"{key} is given both a value and keys")
        with suppress(ValueError):
            value = json.loads(value)
        target[keys[-1]] = value


class ShardedStateLoader:
    """vLLM's names for the files of a sharded state. paceline writes only the first kind."""

    TP_ONLY_PATTERN = "model-rank-{rank}-part-{part}.safetensors"
    PP_AND_TP_PATTERN = "model-pp-{pp_rank}-tp-{tp_rank}-part-{part}.safetensors"


class EngineCore(NamedTuple):
    save_sharded_state: Callable[..., None]


def resolve_chat_template(
    tokenizer: "Tokenizer",
    chat_template: str | None,
    tools: list[dict[str, Any]] | None,
    *,
    model_config: object = None,
) -> str | None:
    """The template's source, or None if there is none."""
    try:
        return tokenizer.get_chat_template(chat_template, tools)
    except ValidationError:
        return None


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = [*map(str, embeds[:4]), *["..."] * (len(embeds) > 4)]
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")


def init_logger(name: str) -> logging.Logger:
    return logging.getLogger(name)


def gpu_sync_allowed(first_only: bool = False) -> nullcontext[None]:
    """In vLLM, this turns off a check for needless waits on the GPU. paceline has none."""
    return nullcontext()


def async_tensor_h2d(
    data: Any, device: "str | torch.device", dtype: "torch.dtype | None" = None
) -> "torch.Tensor":
    """A list, an array or a tensor, on the device."""
    import torch

    return torch.as_tensor(data, dtype=dtype).to(device, non_blocking=True)


def cleanup_dist_env_and_memory(shutdown_ray: bool = False) -> None:
    """An engine frees all that it has once it is dropped, so this only collects garbage."""
    gc.collect()
