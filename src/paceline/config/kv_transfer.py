"""The `kv_transfer_config` option: vLLM's connectors, as other names for the cache's tiers."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from paceline import checks
from paceline.config.option_types import JsonObject, Text, absolute_path, read_keys
from paceline.exceptions import ConfigError

if TYPE_CHECKING:
    from paceline.config.args import EngineArgs

_EXTRA = "kv_connector_extra_config"
_PATH, _BYTES = "shared_storage_path", "cpu_bytes_to_use"
_EXTRA_KEYS = {"ExampleConnector": _PATH, "OffloadingConnector": _BYTES}  # each takes only one
_Bytes = Annotated[float, Meta(ge=1, le=2**50)]


@dataclass(kw_only=True)
class KVTransferConfig:
    kv_connector: Text | None = None
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] | None = None
    kv_connector_extra_config: JsonObject | None = None
    kv_connector_module_path: Text | None = None  # always refused
    kv_load_failure_policy: Literal["recompute"] = "recompute"
    enable_kv_checksum: bool = True  # the store checks every entry either way
    # These are for connectors that use a network, so they have no effect, in vLLM either.
    engine_id: Text | None = None
    kv_port: int | None = None
    kv_buffer_device: Text | None = None


def read_kv_transfer_config(name: str, value: Any) -> dict[str, Any] | None:
    """Only the connector, the role and the connector's own key are kept."""
    keys = read_keys(name, value, KVTransferConfig)
    if "kv_connector_module_path" in keys:
        raise ConfigError(
            f"{name}.kv_connector_module_path is not supported: paceline's connectors are built "
            f"in. Use {' or '.join(_EXTRA_KEYS)}."
        )
    extra = keys.get(_EXTRA, {})
    if not (extra or keys.keys() & {"kv_connector", "kv_role"}):
        return None
    connector = checks.choice(f"{name}.kv_connector", keys.get("kv_connector"), tuple(_EXTRA_KEYS))
    key = _EXTRA_KEYS[connector]
    for given in extra:
        checks.choice(f"Each key of {connector}'s {_EXTRA}", given, (key,))
    if extra.get(key) in (None, "") or "kv_role" not in keys:
        raise ConfigError(f"{name} needs a kv_role, and for {connector}, {key} in {_EXTRA}.")
    if key == _PATH:
        extra = {key: absolute_path(key, extra[key])}
    else:
        checks.choice(f"{connector}'s kv_role", keys["kv_role"], ("kv_both",))
        extra = {key: checks.convert(key, extra[key], _Bytes)}
    return {"kv_connector": connector, "kv_role": keys["kv_role"], _EXTRA: extra}


def set_tiers(args: "EngineArgs") -> None:
    """Set the option that the connector stands for."""
    for key, given in (args.kv_transfer_config or {}).get(_EXTRA, {}).items():
        name, value = ("kv_store", given) if key == _PATH else ("kv_offloading_size", given / 2**30)
        if getattr(args, name) not in (None, value):
            raise ConfigError(f"{name} differs from kv_transfer_config's {key}. Set only one.")
        setattr(args, name, value)
