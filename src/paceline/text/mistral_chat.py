"""A conversation as token ids, by mistral-common's rules."""

import json
from typing import Any

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import TokenizerVersion
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from paceline.exceptions import ValidationError
from paceline.text.history import short_call_id


def encode(
    library: "MistralTokenizer[Any, Any, Any, Any, Any]",
    messages: list[dict[str, Any]],
    continue_final_message: bool,
    variables: dict[str, Any],
) -> list[int]:
    """Like a Jinja template, this passes over the variables that it has no use for."""
    if variables.get("documents"):
        raise ValidationError(
            "Mistral's tokenizer has no place for documents. Put them in a message.",
            parameter="documents",
        )
    version = library.version
    effort = variables.get("reasoning_effort") if version.supports_model_settings else None
    can_think = library.instruct_tokenizer.tokenizer.is_special("[THINK]")
    try:
        request = ChatCompletionRequest.from_openai(
            [_fitted(message, version, can_think) for message in messages],
            variables.get("tools"),
            continue_final_message,
            reasoning_effort=effort,
        )
        return list(library.encode_chat_completion(request).tokens)
    except Exception as error:  # the library raises every kind, assertions included
        cause = (str(error) or type(error).__name__)[:500].encode(errors="replace").decode()
        raise ValidationError(
            f"Mistral's tokenizer refuses these messages: {cause}", parameter="messages"
        ) from None


def _fitted(given: dict[str, Any], version: TokenizerVersion, can_think: bool) -> dict[str, Any]:
    """Make a valid OpenAI message one that the library takes, whichever model wrote it."""
    message = dict(given)
    if not can_think:
        message.pop("reasoning", None)
        message.pop("reasoning_content", None)
    if "tool_call_id" in message:
        message["tool_call_id"] = short_call_id(message["tool_call_id"])
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_call(call) for call in calls]
        if version < TokenizerVersion.v7 or not message.get("content"):
            message["content"] = None  # earlier versions have no place for text beside calls
    return message


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    arguments = function.get("arguments") or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {
        "id": short_call_id(call.get("id")),
        "function": {"name": function["name"], "arguments": text},
    }
