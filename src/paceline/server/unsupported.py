"""Request fields that we know and cannot honour. They are refused by name, never ignored."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from paceline.server.errors import ApiError


class Unsupported(NamedTuple):
    feature: str
    harmless: tuple[Any, ...] = ()  # values that ask for nothing, as null, [] and {} never do


Refusals = Mapping[str, Unsupported]  # by field; dots lead into objects

_STRUCTURE = Unsupported("structured output")
_REASONING = Unsupported("separate reasoning")
_TEXT_ONLY = Unsupported("input or output other than text")
_HOSTED = Unsupported("this hosted service")

SAMPLING: Refusals = {
    "structured_outputs": _STRUCTURE,
    "structural_tag": _STRUCTURE,
    "guided_json": _STRUCTURE,
    "guided_regex": _STRUCTURE,
    "guided_choice": _STRUCTURE,
    "guided_grammar": _STRUCTURE,
    "guided_decoding": _STRUCTURE,
    "guided_decoding_backend": _STRUCTURE,
    "guided_whitespace_pattern": _STRUCTURE,
    "response_format.type": _STRUCTURE._replace(harmless=("text",)),
    "thinking_token_budget": _REASONING._replace(harmless=(-1,)),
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
    "functions": Unsupported("tool calling"),
    "function_call": Unsupported("tool calling", ("none",)),
    "reasoning_effort": _REASONING,
    "include_reasoning": _REASONING._replace(harmless=(True,)),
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
    "text.format.type": _STRUCTURE._replace(harmless=("text",)),
    "text.verbosity": CHAT["verbosity"],
    "reasoning.effort": _REASONING,
    "reasoning.summary": _REASONING,
    "n": Unsupported("several samples in one response", (1,)),
    "prompt_logprobs": Unsupported("prompt logprobs in a response"),
    "truncation": Unsupported("dropping input to fit the context", ("disabled",)),
    "context_management": _HOSTED,
    "conversation": _HOSTED,
    "moderation": _HOSTED,
    "prompt": _HOSTED,
}

MESSAGES: Refusals = {
    "output_format": _STRUCTURE,
    "output_config.format": _STRUCTURE,
    "output_config.effort": _REASONING,
    "thinking.type": _REASONING._replace(harmless=("disabled",)),
    "container": _HOSTED,
    "context_management": _HOSTED,
    "mcp_servers": _HOSTED,
}

GENERATE: Refusals = {
    **{f"sampling_params.{name}": reason for name, reason in SAMPLING.items()},
    "features": _TEXT_ONLY,
    "kv_transfer_params": SAMPLING["kv_transfer_params"],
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
            raise ApiError(400, message, path.removesuffix(".type"))
