"""Checks that a platform computes what the reference does. `paceline doctor --check` runs them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from paceline.config import EngineArgs
from paceline.conformance import attention, engine, experts, latent, media, model, sampling
from paceline.conformance.rig import Case, Rig
from paceline.exceptions import ConfigError
from paceline.platforms.base import Platform


class Check(NamedTuple):
    group: str
    name: str
    run: Callable[[], None]  # raises if the check fails


def list_checks(platform: Platform, args: EngineArgs) -> Iterator[Check]:
    """For what the platform declares, in `args`'s dtype and backend, or else in each usable one."""
    if not __debug__:
        raise ConfigError("The checks are assertions, which Python's -O drops. Run without it.")
    dtype = platform.auto_dtype("bfloat16") if args.dtype == "auto" else args.dtype
    if dtype not in platform.dtypes:
        raise ConfigError(
            f"dtype {dtype} is not supported on platform {platform.name!r}. "
            f"Choose from: {', '.join(platform.dtypes)}."
        )
    args = replace(args, platform=platform.name, dtype=dtype)  # type: ignore[arg-type]
    named = platform.attention_backend(args)
    yield from _on_ops(
        "model ops", chain(model.cases(platform), experts.cases(platform)), platform, args
    )
    yield from _on_ops("sampling ops", sampling.cases(platform), platform, args)
    for backend in platform.list_backends() if args.attention_backend == "auto" else [named]:
        is_usable = dtype in (backend.dtypes or platform.dtypes) and not backend.why_unavailable()
        if is_usable or args.attention_backend != "auto":
            chosen = replace(args, attention_backend=backend.name)
            group = f"attention, {backend.name}"
            listed = chain(*(one.cases(platform, backend) for one in (attention, latent, media)))
            yield from _on_ops(group, listed, platform, chosen)
            for kind in engine.kinds(platform) if backend.name == named.name else ["dense"]:
                run = partial(engine.check_tiny_model, kind, chosen)
                yield Check(f"tiny models, {backend.name}", f"tiny model ({kind})", run)


def _on_ops(
    group: str, cases: Iterator[Case], platform: Platform, args: EngineArgs
) -> Iterator[Check]:
    """The checks share a device, which stays open until the last has been asked for."""
    dtype = getattr(torch, args.dtype)
    ops = platform.create_ops(dtype, args)
    rig, listed = Rig(platform.name, ops, dtype), list(cases)

    def launch_all() -> None:
        for case in listed:
            with suppress(AssertionError), np.errstate(all="ignore"):  # results are undefined
                case(rig)

    try:
        with suppress(Exception):  # the check that meets the same error will report it
            ops.warm_up(launch_all)
        for case in listed:
            settings = ", ".join(f"{key}={value!r}" for key, value in case.keywords.items())
            name = f"{case.func.__name__.removeprefix('check_')}({settings})"
            yield Check(group, name, partial(case, rig))
    finally:
        ops.close()
