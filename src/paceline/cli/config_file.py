"""`--config`: a YAML mapping from flags' names to their values."""

import json

import yaml

from paceline.cli.text_files import open_text
from paceline.exceptions import ConfigError


def read_config_file(path: str) -> list[str]:
    """The words of the equivalent command line."""
    with open_text(path) as file:
        try:
            text = file.read()
            settings, nodes = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid YAML in UTF-8: {error}") from None
    if nodes is None:
        return []
    if not isinstance(settings, dict) or "config" in settings:
        raise ConfigError(f"{path} must hold lines such as `port: 8000`, and name no other config.")
    # A key or a revision such as 0123 is text, though YAML would make it the number 83.
    spelled = {key.value: node.value for key, node in nodes.value if node.id == "scalar"}
    words = []
    for key, value in settings.items():
        if isinstance(value, dict | list):
            words.append(f"--{str(key).lstrip('-')}={json.dumps(value, default=str)}")
        elif value is not None:
            words.append(f"--{str(key).lstrip('-')}={spelled.get(key, value)}")
    return words
