"""What other packages add through entry points. Listing them imports none."""

import os
from typing import TYPE_CHECKING, Any

from paceline.exceptions import ConfigError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

PLATFORMS = "paceline.platforms"  # a platform's name = its subclass of `Platform`
MODELS = "paceline.models"  # a config's `model_type` = its `Family`


def find_plugins(group: str) -> dict[str, "EntryPoint"]:
    """PACELINE_PLUGINS, if set, lists the only names that may load."""
    from importlib.metadata import entry_points

    allowed = os.environ.get("PACELINE_PLUGINS")
    found: dict[str, EntryPoint] = {}
    for entry in entry_points(group=group):
        if allowed is not None and entry.name not in map(str.strip, allowed.split(",")):
            continue
        first = found.setdefault(entry.name, entry)
        if first.value != entry.value:
            raise ConfigError(
                f"Two packages add {entry.name!r} to {group}: {first.value} and {entry.value}. "
                "Uninstall one."
            )
    return found


def load_plugin(entry: "EntryPoint") -> Any:
    try:
        return entry.load()
    except Exception as error:
        raise ConfigError(
            f"The plugin {entry.name!r} ({entry.value}) failed to load: {error!r}. "
            "Repair or uninstall it, or list only the others in PACELINE_PLUGINS."
        ) from error
