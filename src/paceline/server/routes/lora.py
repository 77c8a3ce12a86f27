"""Loading and unloading LoRA adapters while the server runs."""

from msgspec import Struct

from paceline.server import unsupported
from paceline.server.call import Call
from paceline.server.errors import ApiError
from paceline.server.route import Document, Route

_TEXT = "text/plain"


class LoadAdapterRequest(Struct):
    lora_name: str
    lora_path: str
    load_inplace: bool = False
    model: str | None = None  # the base model, where there are several


class UnloadAdapterRequest(Struct):
    lora_name: str


async def load_adapter(call: Call, request: LoadAdapterRequest) -> Document:
    name, path = request.lora_name, request.lora_path
    await call.service.adapters.load(name, path, replace=request.load_inplace, tenant=call.tenant)
    return Document(f"Success: the adapter {name!r} is loaded.".encode(), _TEXT)


async def unload_adapter(call: Call, request: UnloadAdapterRequest) -> Document:
    if not any(request.lora_name in model.adapter_paths for model in call.models.all):
        raise ApiError(404, f"No adapter named `{request.lora_name}` is loaded.", "lora_name")
    await call.use(request.lora_name, "text")
    await call.service.adapters.unload(request.lora_name, call.tenant)
    return Document(f"Success: the adapter {request.lora_name!r} is unloaded.".encode(), _TEXT)


ROUTES = [
    Route(
        "POST",
        "/v1/load_lora_adapter",
        "Offer a LoRA adapter as a model.",
        load_adapter,
        request=LoadAdapterRequest,
        refusals=unsupported.LOAD_ADAPTER,
        response=_TEXT,
        our_names={"lora_request": "lora_path"},
    ),
    Route(
        "POST",
        "/v1/unload_lora_adapter",
        "Stop offering an adapter. Its open requests finish.",
        unload_adapter,
        request=UnloadAdapterRequest,
        needs="nothing",
        response=_TEXT,
    ),
]
