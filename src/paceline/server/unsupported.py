"""Request fields that we know and cannot honour. They are refused by name, never ignored."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from paceline.server.errors import ApiError


class Unsupported(NamedTuple):
    feature: str
    harmless: tuple[Any, ...] = ()  # values that ask for nothing, as null, [] and {} never do


Refusals = Mapping[str, Unsupported]  # by field; dots lead into objects

_TEXT_ONLY = Unsupported("input or output other than text")
_SUMMARY = Unsupported("a summary of the reasoning", ("auto",))
_HOSTED = Unsupported("this hosted service")

SAMPLING: Refusals = {
    "guided_decoding_backend": Unsupported("choosing a backend by request", ("auto",)),
    "use_beam_search": Unsupported("beam search", (False,)),
    "length_penalty": Unsupported("beam search", (1,)),
    "best_of": Unsupported("ranking of samples", (1,)),
    "repetition_detection": Unsupported("repetition detection"),
    "logits_processors": Unsupported("choosing logits processors by request"),
    "kv_transfer_params": Unsupported("KV cache transfer"),
}

COMPLETIONS: Refusals = {
    **SAMPLING,
    "suffix": Unsupported("insertion", ("",)),
    "prompt_embeds": _TEXT_ONLY,
}

CHAT: Refusals = {
    **SAMPLING,
    "functions": Unsupported("the form that `tools` replaced"),
    "function_call": Unsupported("the form that `tool_choice` replaced", ("none",)),
    "audio": _TEXT_ONLY,
    "modalities": _TEXT_ONLY._replace(harmless=(["text"],)),
    "mm_processor_kwargs": _TEXT_ONLY,
    "media_io_kwargs": _TEXT_ONLY,
    "verbosity": Unsupported("a verbosity setting", ("medium",)),
    "store": Unsupported("storing chat completions", (False,)),
    "moderation": _HOSTED,
    "web_search_options": _HOSTED,
}

RESPONSES: Refusals = {
    **SAMPLING,
    "text.verbosity": CHAT["verbosity"],
    "reasoning.summary": _SUMMARY,
    "reasoning.generate_summary": _SUMMARY,
    "n": Unsupported("several samples in one response", (1,)),
    "prompt_logprobs": Unsupported("prompt logprobs in a response"),
    "max_tool_calls": _HOSTED,
    "truncation": Unsupported("dropping input to fit the context", ("disabled",)),
    "context_management": _HOSTED,
    "conversation": _HOSTED,
    "moderation": _HOSTED,
    "prompt": _HOSTED,
}

MESSAGES: Refusals = {
    "container": _HOSTED,
    "context_management": _HOSTED,
    "mcp_servers": _HOSTED,
}

GENERATE: Refusals = {
    **{f"sampling_params.{name}": reason for name, reason in SAMPLING.items()},
    "features": _TEXT_ONLY,
    "kv_transfer_params": SAMPLING["kv_transfer_params"],
}

SCORES: Refusals = {
    "mm_processor_kwargs": _TEXT_ONLY,
    "instruction": Unsupported("a template for pairs"),
    "rank_fields": Unsupported("ranking by fields other than the text", (["text"],)),
    "max_chunks_per_doc": Unsupported("splitting documents", (1,)),
    "max_tokens_per_doc": Unsupported("a cut other than `truncate_prompt_tokens`", (0,)),
    "max_tokens_per_query": Unsupported("a cut other than `truncate_prompt_tokens`", (0,)),
}

EMBEDDINGS: Refusals = {
    "mm_processor_kwargs": _TEXT_ONLY,
    "messages": Unsupported("embedding a conversation"),
    "embed_dtype": Unsupported("another number format", ("float32",)),
    "endianness": Unsupported("another byte order", ("native", "little")),
}


def refuse_unsupported(body: dict[str, Any], refusals: Refusals) -> None:
    for path, (feature, harmless) in refusals.items():
        value: Any = body
        for key in path.split("."):
            if isinstance(value, dict):
                value = value.get(key)
        if value not in (None, [], {}, *harmless):
            cure = f" or set it to {harmless[0]!r}" if harmless else ""
            message = f"`{path}` asks for {feature}, which is not supported. Leave it out{cure}."
            raise ApiError(400, message, path)
