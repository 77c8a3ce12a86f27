"""Command lines made from dataclasses, in all the spellings that vLLM takes.

A flag beats the config file, which beats the environment.
"""

import argparse
import json
import os
import re
from collections.abc import Collection
from dataclasses import MISSING, Field, field, fields
from typing import Any, Generic, NoReturn, TypeVar, cast

from paceline.cli import Invocation
from paceline.cli.config_file import read_config_file
from paceline.compat.options import LACKING, SERVER_LACKING, SHORT_FLAGS, accept_or_refuse
from paceline.config import EngineArgs
from paceline.config.flag_values import argparse_settings, json_or_text, plain_type

T = TypeVar("T")

_FLAG = re.compile(r"(?P<flag>--?[A-Za-z][\w-]*)(?:\.(?P<path>[^=\s]+))?(?:=(?P<value>.*))?", re.S)
_FURTHER_VALUE = re.compile(r"\d+|\w\S*=\S+|\{.*", re.S)  # of a list; unlike a model or a prompt
# Forms that argparse would refuse or overrun, as in `-cc 3` and `--cudagraph-capture-sizes 1 2 m`.
_READ_LOOSELY = ("--compilation-config", "--cudagraph-capture-sizes")
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def parse(invocation: Invocation, options_type: type[T]) -> T:
    line = _CommandLine(invocation, options_type, engine_fields=())
    options, others = line.read()
    if others:
        line.fail(f"there is no flag {_flag(next(iter(others)))}")
    return options


def parse_with_engine(
    invocation: Invocation, options_type: type[T], default_model: str = ""
) -> tuple[T, EngineArgs]:
    """A command with a `default_model` takes another only as --model."""
    line = _CommandLine(
        invocation, options_type, fields(EngineArgs), has_default=bool(default_model)
    )
    options, others = line.read()
    return options, line.engine_args({"model": default_model} | others if default_model else others)


def parse_with_models(
    invocation: Invocation, options_type: type[T], per_model: Collection[str]
) -> tuple[T, list[tuple[T, EngineArgs]], float | None]:
    """For a command with a `models` option. A model's own options beat the shared ones.

    Beside the engine's options, a model may set those named in `per_model`. With several models,
    a shared gpu_memory_utilization is not handed down: it comes back last, as the share of all.
    """
    line = _CommandLine(invocation, options_type, fields(EngineArgs), takes_models=True)
    shared = line.read_values()
    entries = [line.read_model(entry, per_model) for entry in shared.pop("models", ())] or [{}]
    total = None
    if len(entries) > 1 and (stated := shared.pop("gpu_memory_utilization", None)) is not None:
        total = EngineArgs("all", gpu_memory_utilization=stated).gpu_memory_utilization
    models = [line.split(_merged(shared, entry)) for entry in entries]
    return line.split(shared)[0], [(own, line.engine_args(rest)) for own, rest in models], total


def positional(help: str) -> Any:
    """A field given after MODEL, with no flag."""
    return field(metadata={"help": help, "positional": True})


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line: the usage of some fifty flags would bury it."""
        self.exit(2, f"{self.prog}: error: {message}. See `{self.prog} --help`.\n")


class _CommandLine(Generic[T]):
    def __init__(
        self,
        invocation: Invocation,
        options_type: type[T],
        engine_fields: tuple[Field[Any], ...],
        takes_models: bool = False,
        has_default: bool = False,
    ) -> None:
        self._argv = invocation.argv
        self._options_type = options_type
        self._own = {option.name: option for option in fields(cast(Any, options_type))}
        self.fields = {option.name: option for option in engine_fields} | self._own
        self._names = {"-h": "help", "--help": "help", "--config": "config"}  # by flag
        self._positionals = ["model"] if engine_fields and not has_default else []
        self._takes_models = takes_models
        parser = self._parser = _Parser(
            invocation.prog,
            description=invocation.summary,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self.fail = parser.error
        parser.add_argument("--config", metavar="FILE", help="A YAML file of flags and values.")
        engine_group = parser.add_argument_group("engine options")
        for name, option in self.fields.items():
            if option.metadata.get("positional"):
                self._positionals.append(name)
                parser.description = f"{parser.description} {name.upper()}: {_help(option)}"
            else:
                self._add_flag(parser if name in self._own else engine_group, option)
        shown = [*map(str.upper, self._positionals), *["[MODEL ...]"] * takes_models]
        parser.usage = " ".join([parser.prog, *shown, "[options]"])

    def read(self) -> tuple[T, dict[str, Any]]:
        """The command's own options, and the values of all other flags."""
        return self.split(self.read_values())

    def read_values(self) -> dict[str, Any]:
        values = self._read_source(self._argv)
        if "config" in values:
            values = _merged(self._read_source(read_config_file(values.pop("config"))), values)
        for name, option in self._own.items():
            variable = next(filter(os.getenv, option.metadata.get("env", ())), None)
            if variable and name not in values:
                text = os.environ[variable]
                text = json.dumps([text]) if self._type_of(name) is list else text  # one item
                values |= self._read_words([f"{_flag(name)}={text}"])
            if option.default is MISSING and name not in values:
                self.fail(f"{name.upper() if name in self._positionals else _flag(name)} is needed")
        return values

    def split(self, values: dict[str, Any]) -> tuple[T, dict[str, Any]]:
        own = {name: value for name, value in values.items() if name in self._own}
        return self._options_type(**own), {n: v for n, v in values.items() if n not in own}

    def engine_args(self, values: dict[str, Any]) -> EngineArgs:
        for name in [name for name in values if name not in self.fields]:
            accept_or_refuse(name, values.pop(name), self.fields, (*SERVER_LACKING, *LACKING))
        if "model" not in values:
            self.fail("name a model, such as HuggingFaceTB/SmolLM2-135M-Instruct")
        return EngineArgs.from_options(values.pop("model"), **values)

    def read_model(self, entry: str, per_model: Collection[str]) -> dict[str, Any]:
        """One of `models`: a name, or a JSON object of flags and their values."""
        if not entry.lstrip().startswith("{"):
            return {"model": entry}
        if not isinstance(given := json_or_text(entry), dict) or not given.get("model"):
            self.fail(f"""{entry!r} is not a JSON object like '{{"model": "NAME"}}'""")
        words = [
            f"{_flag(key.lstrip('-'))}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in given.items()
            if value is not None
        ]
        values = self._read_words(words)
        for name in values.keys() & {*self._own, "config"} - {*per_model}:
            self.fail(f"{_flag(name)} is for the whole server, not for {values['model']}")
        return values

    def _read_source(self, words: list[str]) -> dict[str, Any]:
        """All the models that one source names are one setting, which replaces another source's."""
        values = self._read_words(words)
        if self._takes_models and "model" in values:
            values["models"] = [values.pop("model"), *values.get("models", ())]
        return values

    def _add_flag(self, group: Any, option: Field[Any]) -> None:
        name = option.name
        flags = [_flag(name), *option.metadata.get("also", ())]
        settings = argparse_settings(option.type, checked_later=name not in self._own)
        group.add_argument(*flags, dest=name, help=_help(option), **settings)
        self._names |= dict.fromkeys(flags, name)
        if self._type_of(name) is bool:
            self._names |= {f"--no-{flag[2:]}": name for flag in flags}

    def _type_of(self, name: str) -> Any:
        return plain_type(self.fields[name].type) if name in self.fields else None

    def _read_words(self, words: list[str]) -> dict[str, Any]:
        """argparse reads our own flags. Dotted ones and vLLM's other flags are taken out first."""
        ours: list[str] = []
        others: dict[str, Any] = {}
        words = [re.sub(r"^-O(\d)$", r"-O=\1", word) for word in words]  # as in -O3
        while words and words[0] != "--":
            word = words.pop(0)
            if not (match := _FLAG.fullmatch(word)):
                ours.append(word)
                continue
            flag = match["flag"].replace("_", "-")
            if flag in self._names and flag not in _READ_LOOSELY and not match["path"]:
                ours.append(self._for_argparse(flag, match["value"]))
            else:
                others = _merged(others, self._other(flag, match["path"], match["value"], words))
        namespace, rest = self._parser.parse_known_args(ours)
        rest += words[1:]
        names = [name for name in self._positionals if name not in namespace]
        for word in (more := rest[len(names) :]):
            # As in `--enable-lora true`, where a model of that name would only fail much later.
            is_value = word.lower() in _TRUE + _FALSE or word.startswith("-") or word.isdecimal()
            if is_value or not self._takes_models:
                self.fail(f"{word!r} was not expected")
        if more:
            namespace.models = [*more, *getattr(namespace, "models", ())]
        return _merged(vars(namespace) | dict(zip(names, rest, strict=False)), others)

    def _for_argparse(self, flag: str, value: str | None) -> str:
        name = self._names[flag]
        if value is None:
            return flag
        if self._type_of(name) is not bool:
            return f"{flag}={value}"
        if value.lower() not in _TRUE + _FALSE:
            self.fail(f"{flag} must be true or false, not {value!r}")
        is_on = (value.lower() in _TRUE) != flag.startswith("--no-")
        return _flag(name if is_on else f"no_{name}")

    def _other(self, flag: str, path: str | None, text: str | None, words: list[str]) -> Any:
        """A flag of unknown type, as a setting. Takes its values from the front of `words`."""
        name = self._names.get(flag) or SHORT_FLAGS.get(flag, flag.lstrip("-").replace("-", "_"))
        if path and flag in self._names and self._type_of(name) is not dict:
            self.fail(f"{flag} is not a JSON object, so it has no key {path!r}")
        value: Any = True
        if text is not None:
            value = json_or_text(text)
        elif name.startswith("no_"):
            name, value = name.removeprefix("no_"), False
        elif words and not (name.startswith(("enable_", "disable_")) or _FLAG.fullmatch(words[0])):
            taken = [json_or_text(words.pop(0))]
            while words and not path and _FURTHER_VALUE.fullmatch(words[0]):
                taken.append(json_or_text(words.pop(0)))
            value = taken if len(taken) > 1 else taken[0]
        for key in reversed(path.split(".") if path else []):
            value = {key: value}
        return {name: value}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _help(option: Field[Any]) -> str:
    text = str(option.metadata["help"])
    default = " ".join(option.default) if isinstance(option.default, tuple) else option.default
    if default is not MISSING and default is not False and default not in (None, ""):
        text += f" Default: {'on' if default is True else default}."
    if variables := option.metadata.get("env"):
        text += f" Or set {' or '.join(variables)}."
    return text.replace("%", "%%")


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_objects = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_objects else value
    return merged
