"""What a server says once it is ready: what it runs, where, and a request to paste."""

import json
import shlex
from typing import Any

from paceline.console.units import format_bytes
from paceline.server.args import ServerArgs
from paceline.server.models import ServedModels
from paceline.server.service import Service
from paceline.server.swapping import SwappedModel, SwappedModels

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]", "": "127.0.0.1"}  # for every interface


def summarize(models: ServedModels, args: ServerArgs, url: str) -> str:
    """`url` is where the server listens. The keys themselves are never shown."""
    key = "an API key is required" if args.api_key else "no API key"
    local_url = "http://localhost" if args.uds else _local_url(url)
    if isinstance(models, SwappedModels):
        rows = {f"Model {number}": _swapped_row(one) for number, one in enumerate(models.all, 1)}
        curl = _curl_line(args, f"{local_url}/v1/models", None)
    else:
        [service] = models.services
        rows = _engine_rows(service) | _reply_rows(service)
        path, fields = _first_request(service)
        curl = _curl_line(args, local_url + path, {"model": service.model_name, **fields})
    if not (args.uds or args.disable_page):
        rows["Page"] = f"{local_url}/"
    rows["Try it"] = curl
    table = "".join(f"\n  {name:12}{text}" for name, text in rows.items())
    return f"Serving {', '.join(model.name for model in models.all)} at {url} ({key}).{table}"


def _swapped_row(model: SwappedModel) -> str:
    state = ", ".join([model.state, *["pinned"] * model.args.pinned])
    if (claim := model.claim) is None:
        return f"{model.name} ({state})"
    devices = " and ".join(sorted(claim.devices))
    return f"{model.name} ({state}), with {claim.share:.1%} of the memory of {devices}"


def _engine_rows(service: Service) -> dict[str, str]:
    args, info = service.engine.args, service.engine.info
    weights = ", ".join(filter(None, (info.dtype, args.quantization)))
    splits = {
        "tensor": args.tensor_parallel_size,
        "pipeline": args.pipeline_parallel_size,
        "data": args.data_parallel_size,
    }
    ways = [f"; {size}-way {kind} parallel" for kind, size in splits.items() if size > 1]
    memory = (
        f"up to {format_bytes(info.kv_cache_bytes)} of KV cache, "
        f"for {info.num_blocks * info.block_size:,} tokens"
    )
    if info.weight_bytes:
        memory = f"{format_bytes(info.weight_bytes)} of weights; {memory}"
    return {
        "Model": f"{args.model} ({weights}), with a context of {info.max_model_len:,} tokens",
        "Platform": f"{info.platform}: {info.device}{''.join(ways)}",
        "Memory": f"On each rank, {memory}" if ways else memory,
    }


def _reply_rows(service: Service) -> dict[str, str]:
    rows = {}
    if markers := service.reply_format.reasoning:
        rows["Reasoning"] = f"read between {markers.start!r} and {markers.end!r}"
    if parser := service.reply_format.tool_parser:
        rows["Tool calls"] = f"read in the format {parser}"
    return rows


def _local_url(url: str) -> str:
    scheme, _, address = url.partition("://")
    host, _, port = address.rpartition(":")
    return f"{scheme}://{_LOOPBACK.get(host, host)}:{port}"


def _curl_line(args: ServerArgs, url: str, body: dict[str, Any] | None) -> str:
    words = ["curl", *(["--unix-socket", args.uds] if args.uds else []), url]
    if body is not None and "file" in body:
        words += [word for name, value in body.items() for word in ("-F", f"{name}={value}")]
    elif body is not None:
        words += ["-H", "Content-Type: application/json", "-d", json.dumps(body)]
    key = ' -H "Authorization: Bearer $PACELINE_API_KEY"' if args.api_key else ""
    return shlex.join(words) + key


def _first_request(service: Service) -> tuple[str, dict[str, Any]]:
    """One that this model can answer."""
    tasks, tokenizer = service.engine.supported_tasks, service.engine.tokenizer
    length = {"max_tokens": min(64, service.engine.info.max_model_len // 4 or 1)}
    if "transcription" in tasks:
        return "/v1/audio/transcriptions", {"file": "@speech.mp3"}
    if "embed" in tasks:
        return "/v1/embeddings", {"input": "Hello" if tokenizer else [0]}
    if "score" in tasks:
        return "/rerank", {"query": "A river?", "documents": ["The Nile", "The Alps"]}
    if "classify" in tasks:
        return "/classify", {"input": "Hello" if tokenizer else [0]}
    if tokenizer is None:
        return "/inference/v1/generate", {"token_ids": [0], "sampling_params": length}
    if not tokenizer.chat_markup():
        return "/v1/completions", {"prompt": "The longest river is", **length}
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}], **length}
