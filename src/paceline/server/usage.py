"""Token counts in OpenAI's form."""

from msgspec import UNSET, Struct, UnsetType

from paceline.server.args import ServiceArgs
from paceline.server.errors import ApiError
from paceline.server.fields import StreamOptions
from paceline.server.generation import Generation, Piece


class PromptTokensDetails(Struct):
    cached_tokens: int
    created_cache_tokens: int
    multimodal_tokens: None = None


class CompletionTokensDetails(Struct):
    reasoning_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | UnsetType = UNSET
    completion_tokens_details: CompletionTokensDetails | None = None


class UsageReport:
    """Which of a reply's parts carry usage, and what it is."""

    def __init__(self, args: ServiceArgs, stream: bool, options: StreamOptions | None) -> None:
        if options is not None and not stream:
            raise ApiError(400, "`stream_options` needs `stream` to be true.", "stream_options")
        options = options or StreamOptions()
        forced = args.enable_force_include_usage
        self.ends_stream = forced or bool(options.include_usage)
        self._on_chunks = forced or bool(options.include_usage and options.continuous_usage_stats)
        self._details = args.enable_prompt_tokens_details
        self._generated: dict[int, int] = {}

    def total(self, generation: Generation, reasoning_tokens: int | None = None) -> Usage:
        prompt, completion = generation.prompt_tokens, generation.completion_tokens
        usage = Usage(prompt, completion, prompt + completion)
        if self._details:
            cached = generation.cached_tokens, generation.newly_cached_tokens
            usage.prompt_tokens_details = PromptTokensDetails(*cached)
        if reasoning_tokens is not None:
            usage.completion_tokens_details = CompletionTokensDetails(reasoning_tokens)
        return usage

    def for_opening(self, piece: Piece) -> Usage | None:
        prompt = len(piece.request.prompt_token_ids)
        return Usage(prompt, 0, prompt) if self._on_chunks else None

    def for_chunk(self, piece: Piece) -> Usage | None:
        """The running count of the piece's own sequence. Call it once for each piece."""
        if not self._on_chunks:
            return None
        prompt = len(piece.request.prompt_token_ids)
        completion = self._generated.get(piece.index, 0) + len(piece.output.token_ids)
        self._generated[piece.index] = completion
        return Usage(prompt, completion, prompt + completion)
