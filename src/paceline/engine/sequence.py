"""One request's progress through the engine."""

from functools import cached_property

from paceline.engine.hashes import block_hashes, media_marks, root_hash
from paceline.messages import EngineRequest, FirstTokenInfo, RequestUpdate
from paceline.worker.protocol import NO_ADAPTER

NEVER = 2**62  # a position that no sequence reaches


class Sequence:
    """There is no prefill or decode phase: a sequence has tokens computed and tokens owed."""

    def __init__(self, request: EngineRequest, order: tuple[int, int], lookahead: int = 0) -> None:
        """`lookahead` is how many tokens past a block its contents depend on."""
        self.request = request
        self.order = order  # (priority, arrival): lower is served first and preempted last
        self.priority = order[0]
        self.token_ids = [*request.prompt_token_ids, *request.output_token_ids]
        self.final_len = len(request.prompt_token_ids) + request.sampling.max_tokens
        self.num_in_flight = 0  # tokens drawn on the device and not yet read, if all drafts hold
        self.first: FirstTokenInfo | None = None  # filled in until the first token is out
        self.closed = False
        self.is_constrained = request.grammar is not None or request.reasoning is not None
        # While it waits for a LoRA slot, only requests that had arrived by then may take one.
        self.overtaken_until: int | None = None
        # A better priority may take its place once it has more tokens than this.
        self.protected_until = 0
        self.num_unreached = len(request.media)  # its last items, which it has yet to hold
        self._lookahead = lookahead
        self._hashes: list[bytes] = []

        # Valid only while running.
        self.row: int | None = None
        self.adapter_slot = NO_ADAPTER
        self.capacity = 0  # it has blocks for the positions before this
        self.next_stop = NEVER  # the cache must be told before it runs on from here, or later
        self.num_computed = 0  # counts steps that are launched and not yet read
        self.num_published = 0  # leading blocks offered to the prefix cache
        self.is_withdrawn = False  # its row holds a draw that does not count, and must be reset
        self.is_held = False  # withdrawn, and not to run before its mask has come
        self.num_proposed = 0  # drafts that its last step leaves in its row
        self.drafts: list[int] = []  # those of the last step that was read
        self.guessed_right = False  # whether that step drew the first draft of the one before
        self.match = self.earlier_match = 0  # `StepResult.matches` of those two steps
        self.excerpt = range(0)  # the places in earlier replies for which its row's excerpt serves

    @cached_property
    def owner(self) -> bytes:
        """Only sequences with the same one share cached blocks, or draft from each other."""
        return root_hash(self.request.cache_salt, self.request.adapter)

    @property
    def num_owed(self) -> int:
        """Tokens that it must compute before it can draw again."""
        return len(self.token_ids) + self.num_in_flight - self.num_computed

    @property
    def has_output(self) -> bool:
        return len(self.token_ids) > len(self.request.prompt_token_ids)

    @property
    def needs_prompt_scores(self) -> bool:
        return self.request.sampling.prompt_logprobs is not None and not self.has_output

    @property
    def needs_every_state(self) -> bool:
        """Whether its result reads the state of each prompt token, which no prefix hit gives."""
        pooling = self.request.pooling
        return self.needs_prompt_scores or bool(pooling and pooling.tokens_per_vector)

    def num_named_blocks(self, num_tokens: int, block_size: int) -> int:
        """How many of the full blocks in the first `num_tokens` can be hashed."""
        return min(num_tokens, len(self.token_ids) - self._lookahead) // block_size

    def hashes(self, num_blocks: int, block_size: int) -> list[bytes]:
        """The chained hashes of at least the first `num_blocks` blocks."""
        done, ahead = len(self._hashes), self._lookahead
        if num_blocks > done:
            parent = self._hashes[-1] if done else self.owner
            tokens = self.token_ids[done * block_size : num_blocks * block_size + ahead]
            media = self.request.media
            marks = media_marks(media, done, block_size) if media else None
            self._hashes += block_hashes(parent, tokens, block_size, ahead, marks)
        return self._hashes

    def append(self, token_id: int) -> RequestUpdate:
        """Take a drawn token, and say whether it ends the sequence."""
        update = RequestUpdate(self.request.request_id, [], first=self.first)
        self.first = None
        self.extend(update, token_id)
        return update

    def extend(self, update: RequestUpdate, token_id: int) -> None:
        self.token_ids.append(token_id)
        update.token_ids.append(token_id)
        sampling = self.request.sampling
        if token_id in sampling.eos_token_ids:
            update.finish_reason = "stop"
        elif token_id in sampling.stop_token_ids:
            update.finish_reason, update.stop_reason = "stop", token_id
        elif len(self.token_ids) == self.final_len:
            update.finish_reason = "length"
