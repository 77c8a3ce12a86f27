"""The forms that a prompt can take."""

from typing import NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]  # only requests with the same salt share cached prefixes


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # copied to the output; the ids are what the model reads
    cache_salt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt
