"""Routes for a trainer: pauses, weight updates, and what it asks about the server."""

from functools import partial
from typing import Any

from msgspec import Struct, json

from paceline import checks
from paceline.compat.trainers import WeightTransferInitRequest, WeightTransferUpdateRequest
from paceline.server.call import Call
from paceline.server.errors import ApiError
from paceline.server.route import Route
from paceline.server.unsupported import Unsupported

_CONFIGS = {  # vLLM's sections, with those of their keys that are options here
    "model_config": ("model", "revision", "tokenizer", "quantization", "logprobs_mode", "seed"),
    "cache_config": ("enable_prefix_caching", "gpu_memory_utilization", "kv_cache_dtype"),
    "parallel_config": ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
}


class Status(Struct):
    status: str


class Aborted(Status):
    aborted: int


class Paused(Struct):
    is_paused: bool


class Message(Struct):
    message: str


class WorldSize(Struct):
    world_size: int


class ServerInfo(Struct):
    vllm_config: dict[str, Any] | str


class WeightInfo(Struct):
    weight_version: str


class Renamed(Struct):
    success: bool
    new_version: str


class AbortRequest(Struct):
    request_ids: list[str] = []  # as replies give them; none means all


class InitRequest(Struct):
    init_info: dict[str, Any]


class UpdateRequest(Struct):
    update_info: dict[str, Any]


class FinishRequest(Struct):
    weight_version: str | None = None


class RenameRequest(Struct):
    new_version: str


async def pause(call: Call) -> Status:
    mode: Any = call.query("mode", "abort")
    clears = call.query_flag("clear_cache", True)
    await call.service.engine.pause_generation(mode=mode, clear_cache=clears)
    return Status("paused")


async def resume(call: Call) -> Status:
    await call.service.engine.resume_generation()
    return Status("resumed")


async def is_paused(call: Call) -> Paused:
    return Paused(await call.service.engine.is_paused())


async def abort_requests(call: Call, request: AbortRequest) -> Aborted:
    return Aborted("aborted", await call.service.abort(request.request_ids or None))


async def world_size(call: Call) -> WorldSize:
    return WorldSize(call.service.engine.get_world_size(call.query_flag("include_dp", True)))


async def server_info(call: Call) -> ServerInfo:
    style = call.query("config_format", "text")
    checks.choice("config_format", style, ("text", "json"))
    args, info = call.service.engine.args, call.service.engine.info
    config: dict[str, Any] = {
        section: {name: getattr(args, name) for name in names}
        for section, names in _CONFIGS.items()
    }
    config["model_config"] |= {
        "dtype": f"torch.{info.dtype}",
        "max_model_len": info.max_model_len,
        "enable_sleep_mode": args.enable_sleep_mode,
    }
    config["cache_config"] |= {"block_size": info.block_size, "num_gpu_blocks": info.num_blocks}
    config["scheduler_config"] = {
        name: getattr(info, name) for name in ("max_num_seqs", "max_num_batched_tokens")
    }
    config["weight_transfer_config"] = args.weight_transfer_config
    return ServerInfo(config if style == "json" else json.encode(config).decode())


async def weight_info(call: Call) -> WeightInfo:
    return WeightInfo(await call.service.engine.get_weight_version())


async def rename(call: Call, request: RenameRequest) -> Renamed:
    await call.service.engine.update_weight_version(request.new_version)
    return Renamed(True, request.new_version)


async def init_transfer(call: Call, request: InitRequest) -> Message:
    await call.service.engine.init_weight_transfer_engine(
        WeightTransferInitRequest(request.init_info)
    )
    return Message("The workers have joined the trainer.")


async def shut_down_transfer(call: Call) -> Message:
    await call.service.engine.shutdown_weight_transfer_engine()
    return Message("The workers have left the trainer.")


async def start_update(call: Call) -> Message:
    if call.service.engine.args.weight_transfer_config is None:  # another model has one
        raise ApiError(400, "This model has no --weight-transfer-config.")
    await call.service.engine.start_weight_update()
    return Message("An update is open.")


async def update(call: Call, request: UpdateRequest) -> Message:
    await call.service.engine.update_weights(WeightTransferUpdateRequest(request.update_info))
    return Message("The tensors have arrived.")


async def finish_update(call: Call, request: FinishRequest) -> Message:
    await call.service.engine.finish_weight_update(request.weight_version)
    return Message("The update is committed.")


_get = partial(Route, "GET", needs="text")
_post = partial(Route, "POST", response=Message)

DEV_ROUTES = [
    _post(
        "/pause", "Stop generating. The query takes mode and clear_cache.", pause, response=Status
    ),
    _post("/resume", "Go on generating.", resume, response=Status),
    _get("/is_paused", "Whether generation is paused.", is_paused, response=Paused),
    _post(
        "/abort_requests",
        "Abort the named requests, or all.",
        abort_requests,
        request=AbortRequest,
        response=Aborted,
    ),
    _get("/get_world_size", "The ranks that take an update.", world_size, response=WorldSize),
    _get("/server_info", "The engine's main settings.", server_info, response=ServerInfo),
    _get("/weight_info", "The version of the weights.", weight_info, response=WeightInfo),
    _post(
        "/update_weight_version",
        "Rename that version.",
        rename,
        request=RenameRequest,
        response=Renamed,
    ),
]

TRANSFER_ROUTES = [
    _post("/init_weight_transfer_engine", "Join a trainer.", init_transfer, request=InitRequest),
    _post("/shutdown_weight_transfer_engine", "Leave it.", shut_down_transfer),
    _post("/start_weight_update", "Open an update. Requests wait for it.", start_update),
    _post("/update_weights", "Take tensors from the trainer.", update, request=UpdateRequest),
    _post(
        "/finish_weight_update",
        "Commit the update.",
        finish_update,
        request=FinishRequest,
        refusals={"baseline": Unsupported("checksums of the weights")},
        may_lack_body=True,
    ),
]
