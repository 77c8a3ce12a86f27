"""The calls to the workers that start and stop a profile."""

from typing import Any

from paceline.config import EngineArgs
from paceline.exceptions import ValidationError


def profile_call(args: EngineArgs, *, starts: bool) -> dict[str, Any]:
    """The arguments of `collective_rpc`. The function is named, so torch is not imported here."""
    if args.profiler_config is None:
        raise ValidationError("To profile, start the engine with profiler_config.")
    name, given = ("start", (args.profiler_config,)) if starts else ("stop", ())
    return {"method": f"paceline.worker.profiling:{name}", "args": given, "read_only": True}
