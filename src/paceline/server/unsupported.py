"""Request fields that we know and cannot honour.

One is refused by name if going on would give the caller something other than what it asked for. A
preference or an offer is accepted, and the log says once that it has no effect.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from paceline.server.errors import ApiError
from paceline.server.notes import note_unused


class Unsupported(NamedTuple):
    feature: str
    harmless: tuple[Any, ...] = ()  # values that ask for nothing, as null, [] and {} never do
    instead: str | None = None  # the field that does the same


Refusals = Mapping[str, Unsupported]  # by field; dots lead into objects, and lists of objects
Preferences = Mapping[str, tuple[Any, ...]]  # the same, to the values that hold here anyway

_TEXT_ONLY = Unsupported("input or output other than text")
_HOSTED = Unsupported("this hosted service")
_TRANSFER = Unsupported("cache transfer between servers")
_SOME_PROMPT_SCORES = Unsupported("a part of the prompt logprobs")
_REASONING_STATE = Unsupported("a state of reasoning other than the prompt's")
_OTHER_CUT = Unsupported("a cut other than `truncate_prompt_tokens`", (0,))


def _replaced(by: str, *harmless: Any) -> Unsupported:
    return Unsupported("an older form of request", harmless, by)


_MEDIA: Refusals = {"mm_processor_kwargs": _TEXT_ONLY, "media_io_kwargs": _TEXT_ONLY}

_GENERATING: Refusals = {
    "watermarking": Unsupported("a watermark", (False,)),
    "kv_transfer_params": _TRANSFER,
    "ec_transfer_params": _TRANSFER,
}

_SAMPLING: Refusals = {
    **_GENERATING,
    "guided_json": _replaced("structured_outputs.json"),
    "guided_regex": _replaced("structured_outputs.regex"),
    "guided_choice": _replaced("structured_outputs.choice"),
    "guided_grammar": _replaced("structured_outputs.grammar"),
    "guided_whitespace_pattern": _replaced("structured_outputs.whitespace_pattern"),
    "guided_decoding": _replaced("structured_outputs"),
    "structural_tag": _replaced("structured_outputs.structural_tag"),
    "guided_decoding_backend": Unsupported("choosing a backend by request", ("auto",)),
    "best_of": Unsupported("ranking of samples", (1,)),
    "repetition_detection": Unsupported("repetition detection"),
    "logits_processors": Unsupported("choosing logits processors by request"),
    "routed_experts_prompt_start": Unsupported("a report of the experts chosen", (0,)),
}

_BEAMS: Refusals = {
    "use_beam_search": Unsupported("beam search on this route", (False,)),
    "length_penalty": Unsupported("beam search on this route", (1,)),
}

CONVERSATION: Refusals = {
    "media_io_kwargs": Unsupported("a choice of how files are read", instead="mm_processor_kwargs")
}

COMPLETIONS: Refusals = {
    **_SAMPLING,
    "suffix": Unsupported("insertion", ("",)),
    "prompt_embeds": _TEXT_ONLY,
}

CHAT: Refusals = {
    **_SAMPLING,
    **CONVERSATION,
    "functions": _replaced("tools"),
    "function_call": _replaced("tool_choice", "none"),
    "audio": _TEXT_ONLY,
    "modalities": _TEXT_ONLY._replace(harmless=(["text"],)),
    "moderation": _HOSTED,
    "web_search_options": _HOSTED,  # unlike a listed tool, this makes the vendor search
}

CHAT_PREFERENCES: Preferences = {"verbosity": ("medium",), "store": (False,), "messages.audio": ()}

CHAT_BATCH: Refusals = {
    **CHAT,
    **_BEAMS,
    "stream": Unsupported("streaming a batch", (False,)),
    "n": Unsupported("several samples of each conversation", (1,)),
    "tools": Unsupported("tools in a batch"),
    "continue_final_message": Unsupported("continuing the messages of a batch", (False,)),
    "prompt_logprobs": Unsupported("prompt logprobs in a batch"),
}

RENDERED_CHAT: Refusals = {**CHAT, **_BEAMS}
RENDERED_COMPLETIONS: Refusals = {**COMPLETIONS, **_BEAMS}

RESPONSES: Refusals = {
    **_SAMPLING,
    **_BEAMS,
    **CONVERSATION,
    "n": Unsupported("several samples in one response", (1,)),
    "return_weight_versions": Unsupported("versions of the weights in a response", (False,)),
    "prompt_logprobs": Unsupported("prompt logprobs in a response"),
    "prompt_cache_options.prewarm": Unsupported("filling the cache without a reply", (False,)),
    "enable_response_messages": Unsupported("the model's raw messages", (False,)),
    "previous_input_messages": Unsupported("raw messages", instead="input"),
    "conversation": _HOSTED,
    "moderation": _HOSTED,
    "prompt": _HOSTED,
}

RESPONSES_PREFERENCES: Preferences = {
    "text.verbosity": ("medium",),
    "reasoning.summary": (),
    "reasoning.generate_summary": (),
    "reasoning.context": ("auto",),
    "reasoning.mode": ("standard",),
    "reasoning.experimental": (),
    "max_tool_calls": (),  # it counts only those of hosted tools
    "context_management": (),
    "multi_agent": (),
    "personality": (),
}

MESSAGES: Refusals = {
    **_GENERATING,
    **dict.fromkeys(
        ["structured_outputs", "response_format", *(n for n in _SAMPLING if "guided" in n)],
        Unsupported("another API's constraint", instead="output_config.format"),
    ),
    "container": _HOSTED,
    "compaction": Unsupported("a summary in place of a reply"),
    "thread.previous_message_id": Unsupported("a conversation that the server holds"),
}

MESSAGES_PREFERENCES: Preferences = {
    "context_management": (),
    "mcp_servers": (),
    "output_config.task_budget": (),
    "speed": ("standard",),
    "fallbacks": (),
    "resumption": ({"type": "disabled"},),
    "server_timeout_minutes": (),
    "thread": (),
}

GENERATE: Refusals = {
    **{f"sampling_params.{name}": reason for name, reason in {**_SAMPLING, **_BEAMS}.items()},
    "sampling_params.prompt_logprob_token_ids": _SOME_PROMPT_SCORES,
    "sampling_params.prompt_logprob_start": _SOME_PROMPT_SCORES._replace(harmless=(0,)),
    "sampling_params.skip_reading_prefix_cache": Unsupported(
        "passing the prefix cache by", (False,), "cache_salt"
    ),
    **_GENERATING,
    **_MEDIA,
    "features": _TEXT_ONLY,
    "content_parts": _TEXT_ONLY,
    "encode_media_fragment": _TEXT_ONLY,
    "return_prompt_features": _TEXT_ONLY._replace(harmless=(False,)),
    "reasoning_ended": _REASONING_STATE,
    "reasoning_parser_kwargs": _REASONING_STATE,
}

SCORES: Refusals = {
    **_MEDIA,
    "instruction": Unsupported("a template for pairs"),
    "chat_template_kwargs": Unsupported("a template for pairs"),
    "add_special_tokens": Unsupported("a pair without its special tokens", (True,)),
    "rank_fields": Unsupported("ranking by fields other than the text", (["text"],)),
    "max_chunks_per_doc": Unsupported("splitting documents", (1,)),
    "max_tokens_per_doc": _OTHER_CUT,
    "max_tokens_per_query": _OTHER_CUT,
}

EMBEDDINGS: Refusals = {
    **_MEDIA,
    "normalize": Unsupported("the form that `use_activation` replaced"),
}

# A form's values are text.
_OFF = "false", "False", "0"
_SPEAKERS = Unsupported("the names of speakers")
_HINTS = Unsupported("a list of likely words", instead="prompt")

AUDIO: Refusals = {
    "timestamp_granularities": Unsupported("timestamps of words", ("segment", ["segment"])),
    "include": Unsupported("the logprobs of a transcript's tokens"),
    "chunking_strategy": Unsupported("another way to cut a recording", ("auto",)),
    "known_speaker_names": _SPEAKERS,
    "known_speaker_references": _SPEAKERS,
    "keywords": _HINTS,
    "hotwords": _HINTS,
    "languages": Unsupported("a list of languages", instead="language"),
    "to_language": Unsupported("a translation into another language than English", ("en",)),
    "transcript_mode": Unsupported("another style of transcript"),
    "max_completion_tokens": Unsupported("a transcript that is cut short"),
    "ignore_eos": Unsupported("a transcript that runs on", _OFF),
    "use_beam_search": Unsupported("beam search", _OFF),
    "length_penalty": Unsupported("beam search", ("1", "1.0")),
    "n": Unsupported("several transcripts", ("1",)),
    "watermarking": Unsupported("a watermark", _OFF),
    "vllm_xargs": Unsupported("arguments for logits processors"),
    "stream_continuous_usage_stats": Unsupported("usage in every event", _OFF),
}

LOAD_ADAPTER: Refusals = {"is_3d_lora_weight": Unsupported("an adapter on experts", (False,))}


def refuse_unsupported(body: dict[str, Any], refusals: Refusals) -> None:
    for path, (feature, harmless, instead) in refusals.items():
        if _asks(body, path, harmless):
            cure = f"Leave it out or set it to {harmless[0]!r}" if harmless else "Leave it out"
            cure = f"Use `{instead}`" if instead else cure
            raise ApiError(
                400, f"`{path}` asks for {feature}, which is not supported. {cure}.", path
            )


def note_preferences(body: dict[str, Any], preferences: Preferences) -> None:
    for path, harmless in preferences.items():
        if _asks(body, path, harmless):
            note_unused(path)


def _asks(body: dict[str, Any], path: str, harmless: tuple[Any, ...]) -> bool:
    if path.partition(".")[0] not in body:
        return False
    return any(value not in (None, [], {}, *harmless) for value in _values_at(body, path))


def _values_at(body: dict[str, Any], path: str) -> list[Any]:
    values: list[Any] = [body]
    for key in path.split("."):
        objects = (item for value in values for item in (value if type(value) is list else [value]))
        values = [item[key] for item in objects if isinstance(item, dict) and key in item]
    return values
