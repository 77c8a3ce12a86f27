"""`paceline doctor`: what this machine can run, and whether it computes the right things."""

import logging
import platform as host
import time
import traceback
from contextlib import closing
from dataclasses import dataclass
from importlib import metadata
from itertools import groupby
from typing import TYPE_CHECKING

from paceline import plugins
from paceline.cli import Invocation
from paceline.cli.flags import parse
from paceline.config import EngineArgs
from paceline.exceptions import PacelineError
from paceline.server.args import option
from paceline.version import __version__

if TYPE_CHECKING:
    from paceline.platforms.base import Platform

_PACKAGES = (
    *("torch", "triton", "flash-attn", "flash-attn-3", "amd-aiter", "jax", "torch-npu", "ray"),
    *("transformers", "llguidance", "xgrammar", "outlines-core", "lm-format-enforcer"),
)


@dataclass(kw_only=True)
class DoctorOptions:
    platform: str = option("auto", "The platform to describe and check.")
    check: bool = option(False, "Run the ops' conformance suite and tiny models on the device.")
    dtype: str = option("auto", "The type to check.")
    attention_backend: str = option("auto", "The backend to check. 'auto': each usable one.")


def doctor(invocation: Invocation) -> None:
    options = parse(invocation, DoctorOptions)
    settings = {name: value for name, value in vars(options).items() if name != "check"}
    args = EngineArgs("unused", **settings)
    from paceline.platforms import registry  # torch takes seconds, which `--help` should not

    _section("Versions", _versions())
    _section("Platforms", {name: _status(name) for name in registry.platform_names()})
    if models := plugins.find_plugins(plugins.MODELS):
        _section("Model plugins", {name: entry.value for name, entry in models.items()})
    platform = registry.select_platform(args.platform)
    _section(f"Platform {platform.name}", _description(platform))
    _section("Attention backends", _backends(platform))
    platform.attention_backend(args)
    _section("Ops", _ops(platform))
    if options.check:
        _check(platform, args)


def _section(title: str, facts: dict[str, str]) -> None:
    width = max(map(len, facts))
    lines = (f"  {name:{width}}  {' '.join(text.split())}" for name, text in facts.items())
    print(title, *lines, "", sep="\n", flush=True)


def _versions() -> dict[str, str]:
    found = {"paceline": __version__, "Python": host.python_version(), "system": host.platform()}
    absent = []
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            absent.append(package)
    return found | {"not installed": ", ".join(absent) or "-"}


def _status(name: str) -> str:
    from paceline.platforms.registry import make_platform

    try:
        return f"usable: {make_platform(name).describe()}"
    except Exception as error:  # a vendor's library may fail in any way
        reason = str(error).removeprefix(f"platform {name!r} was asked for, but ")
        return f"not usable: {reason if isinstance(error, PacelineError) else repr(error)}"


def _description(platform: "Platform") -> dict[str, str]:
    from paceline.platforms.base import Feature

    has = {True: list[str](), False: list[str]()}
    for feature in Feature:
        has[feature in platform.features].append(feature.value)
    lists = {
        "dtypes": platform.dtypes,
        "cache dtypes": platform.cache_dtypes,
        "quantized weights": platform.weight_kinds,
        "block sizes": platform.block_sizes,
        "supports": has[True],
        "does not support": has[False],
    }
    joined = {label: ", ".join(map(str, items)) or "-" for label, items in lists.items()}
    return {"chip": platform.describe(), **platform.facts(), **joined}


def _backends(platform: "Platform") -> dict[str, str]:
    from paceline.platforms.base import BACKEND_HOMES, homes_of

    found: dict[str, str] = {}
    for backend in platform.list_backends():
        usable = f"usable{'' if found else ', the default'}; graphs: {backend.graph_support.name}"
        problem = backend.why_unavailable()
        found[backend.name] = f"not usable: {problem}" if problem else usable
    for name in (name for names in BACKEND_HOMES.values() for name in names):
        found.setdefault(name, f"not usable: it belongs to platform {homes_of(name)}")
    return found


def _ops(platform: "Platform") -> dict[str, str]:
    """Those that a platform need not have a kernel for."""
    import torch

    from paceline.ops import ALL

    dtype = getattr(torch, platform.auto_dtype("float32"))
    with closing(platform.create_ops(dtype, EngineArgs("unused"))) as ops:
        otherwise = "runs plainly, which is slow" if ops.has_torch_views else "not supported"
        return {op.name: "has a kernel" if op.is_tuned(ops) else otherwise for op in ALL}


def _check(platform: "Platform", args: EngineArgs) -> None:
    from paceline.conformance import list_checks

    logger = logging.getLogger("paceline")
    logger.setLevel(logging.WARNING if logger.level == logging.INFO else logger.level)
    print("Checks", flush=True)
    num_checks, num_failed, started = 0, 0, time.monotonic()
    for group, checks in groupby(list_checks(platform, args), lambda check: check.group):
        outcomes = []
        for check in checks:
            try:
                check.run()
                outcomes.append(True)
            except Exception as error:
                outcomes.append(False)
                print(f"  FAILED {check.name}\n    {_explain(error)}", flush=True)
        print(f"  {group}: {sum(outcomes)} of {len(outcomes)} passed", flush=True)
        num_checks, num_failed = num_checks + len(outcomes), num_failed + outcomes.count(False)
    if num_failed:
        raise PacelineError(f"{num_failed} of {num_checks} checks failed on {platform.describe()}.")
    print(f"All {num_checks} checks passed in {time.monotonic() - started:.0f} s.")


def _explain(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:300]
    return f"{type(error).__name__} at {place.filename}:{place.lineno}: {text}"
