"""`--config`: a YAML mapping from flags' names to their values."""

import json

import yaml

from paceline.cli.text_files import open_text
from paceline.exceptions import ConfigError


def read_config_file(path: str) -> list[str]:
    """The words of the equivalent command line."""
    with open_text(path) as file:
        try:
            loader = yaml.SafeLoader(file)
            root = loader.get_single_node()
            if root is None:
                return []
            if not isinstance(root, yaml.MappingNode):
                raise ConfigError("it must hold lines such as `port: 8000`.")
            words: dict[str, str | None] = {}
            for key, node in root.value:
                flag = "--" + str(key.value).lstrip("-").replace("_", "-")
                if flag in words or flag == "--config":
                    raise ConfigError(f"line {key.start_mark.line + 1} sets {flag} a second time.")
                words[flag] = (_models_text if flag == "--models" else _text)(node, loader)
                if flag == "--api-key" and not node.value:  # as an unfilled template leaves it
                    raise ConfigError("api-key is empty. Give a key, or remove the line.")
        except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
            raise ConfigError(f"Cannot use {path}: {error}") from None
    return [f"{flag}={text}" for flag, text in words.items() if text is not None]


def _models_text(node: yaml.Node, loader: yaml.SafeLoader) -> str | None:
    """Each model's options are read as the file's own lines are."""

    def entry(item: yaml.Node) -> object:
        if not isinstance(item, yaml.MappingNode):
            return _text(item, loader)
        loader.flatten_mapping(item)  # for `<<: *shared`
        return {str(key.value): _text(value, loader) for key, value in item.value}

    if not isinstance(node, yaml.SequenceNode):
        return _text(node, loader)
    return json.dumps([entry(item) for item in node.value])


def _text(node: yaml.Node, loader: yaml.SafeLoader) -> str | None:
    """Scalars stay as they are written: YAML would make the key 0123 the number 83."""
    value = loader.construct_object(node, deep=True)
    if isinstance(node, yaml.ScalarNode):
        return None if value is None else str(node.value)
    if isinstance(node, yaml.SequenceNode) and all(isinstance(i.value, str) for i in node.value):
        value = [item.value for item in node.value]
    return json.dumps(value, default=str)
