"""The options that concern images and video, and a checkpoint's settings for preparing them."""

from typing import Any

from paceline import checks
from paceline.config.files import ModelFiles
from paceline.config.option_types import JsonObject, texts

DEFAULT_LIMIT = 999  # items of one kind in a prompt
_KINDS = ("image", "video", "audio")


def read_limits(name: str, value: Any) -> dict[str, int]:
    """vLLM also takes an object for each kind, whose keys besides `count` size its profile run."""
    limits = {}
    for kind, limit in checks.convert(name, value, JsonObject).items():
        checks.choice(f"Each key of {name}", kind, _KINDS)
        count = limit.get("count", DEFAULT_LIMIT) if isinstance(limit, dict) else limit
        limits[kind] = checks.integer(f"{name}.{kind}", count, 0)
    return limits


def read_domains(name: str, value: Any) -> list[str] | None:
    domains = texts(name, value)
    for domain in domains or ():
        if "/" in domain or domain.count(":") == 1:
            raise checks.wrong(name, "a host's name alone, such as example.com", domain)
    return domains


def processor_settings(files: ModelFiles, kind: str) -> dict[str, Any]:
    """Those of transformers' image or video processor, from whichever file has them."""
    whole = files.read_json("processor_config.json") if files.probe("processor_config.json") else {}
    if isinstance(nested := whole.get(f"{kind}_processor"), dict):
        return nested
    own = files.read_json("video_preprocessor_config.json") if kind == "video" else {}
    return own or files.read_json("preprocessor_config.json")
