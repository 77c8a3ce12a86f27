"""A host: the process that holds one compiled grammar, and the guides that follow it."""

import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
from msgspec.structs import replace

from paceline.grammar import protocol
from paceline.grammar.backends import fallbacks
from paceline.grammar.backends.base import Backend, MatcherFactory
from paceline.grammar.distinct import keeping_distinct, values_to_compare
from paceline.grammar.errors import GrammarError, Unsupported
from paceline.grammar.guide import Guide, Mask
from paceline.grammar.markers import SpecialMarkers, spellings_of_specials
from paceline.grammar.reasoning import Reasoning
from paceline.grammar.vocabulary import Vocabulary
from paceline.messages import GrammarSpec
from paceline.process import Channel

MAX_MEMORY_BYTES = 2 * 2**30  # on top of what the launcher holds
_WALL_TIME_FACTOR = 10  # for a host that is stuck without using the processor
_COMPILE_NICENESS = 5


def compile_grammar(
    backend: Backend, grammar: GrammarSpec, vocabulary: Vocabulary
) -> MatcherFactory:
    spellings = {}
    if grammar.form in ("structural_tag", "lark", "gbnf"):
        spellings = spellings_of_specials(vocabulary, grammar.source)
    if spellings:  # or a forced token might run into a marker, and rule its special token out
        grammar = replace(grammar, any_spelling=True)
    if compared := values_to_compare(grammar):
        grammar = replace(grammar, any_spelling=True)
    new_matcher = backend.compile(grammar, backend.translate(grammar))
    if compared:
        new_matcher = keeping_distinct(new_matcher, compared, vocabulary)
    first = new_matcher()
    if not first.allowed() and not first.can_end():
        raise GrammarError(f"No text fits the {grammar.noun}.")
    if spellings:
        return lambda: SpecialMarkers(new_matcher(), spellings, {*vocabulary.eos_token_ids})
    return new_matcher


class Host:
    """`backend` is None if there is to be no grammar, and an error if none can be served."""

    def __init__(
        self,
        channel: Channel[protocol.Command],
        setup: protocol.Setup,
        vocabulary: Vocabulary,
        backend: Backend | str | None,
    ) -> None:
        self._channel = channel
        self._setup = setup
        self._vocabulary = vocabulary
        self._backend = backend
        self._new_matcher: MatcherFactory | None = None
        self._guides: dict[int, Guide] = {}
        self._reasonings: dict[tuple[str, str, str], Reasoning] = {}

    def serve(self) -> None:
        """Until the engine closes the socket."""
        _limit_memory()
        self._channel.send(protocol.Started(os.getpid()))
        for command in self._channel:
            if isinstance(command, protocol.Compile):
                with (
                    time_limit(self._setup.time_limit),
                    ThreadPoolExecutor(1, initializer=_be_nice) as thread,
                ):
                    verdict = thread.submit(self._compile, command.grammar).result()
                self._channel.send(verdict)
            else:
                self._answer_all(command)

    def _compile(self, grammar: GrammarSpec | None) -> protocol.Event:
        if grammar is None and isinstance(self._backend, str):
            return protocol.Refused(self._backend, [])
        if grammar is None or self._backend is None:
            return protocol.Compiled()
        try:
            if isinstance(self._backend, str):
                raise Unsupported(self._backend)
            self._new_matcher = compile_grammar(self._backend, grammar, self._vocabulary)
        except Unsupported as error:
            return protocol.Refused(_reason(error), fallbacks(self._setup.backend, grammar))
        except BaseException as error:
            return protocol.Refused(_reason(error), [])
        return protocol.Compiled()

    def _answer_all(self, command: protocol.Asks) -> None:
        started = time.thread_time()
        for stream in command.closed:
            self._guides.pop(stream, None)
        if answers := [self._answer(ask) for ask in command.asks]:
            seconds = time.thread_time() - started
            self._channel.send(protocol.Answers(answers, seconds))

    def _answer(self, ask: protocol.Ask) -> protocol.Answer:
        # Left running between masks, since waiting for the next uses no processor time.
        signal.setitimer(signal.ITIMER_PROF, self._setup.time_limit)
        try:
            if ask.rules is not None:
                self._guides[ask.stream] = self._new_guide(ask.rules)
            guide = self._guides[ask.stream]
            guide.extend(ask.token_ids)
            mask = guide.mask()
            later = guide.masks_after(ask.drafts, mask)
        except BaseException as error:
            return protocol.Answer(ask.stream, error=_reason(error))
        return protocol.Answer(ask.stream, *self._pack(mask), None, [*map(self._pack, later)])

    def _pack(self, mask: Mask | None) -> tuple[bytes | None, bool]:
        if mask is None:
            return None, False
        return mask.allowed.to_bytes(self._vocabulary.mask_bytes, "little"), mask.is_forced

    def _new_guide(self, rules: protocol.TokenRules) -> Guide:
        reasoning = None
        if (spec := rules.reasoning) is not None:
            markers = spec.start, spec.end, spec.forced_end
            reasoning = self._reasonings.get(markers) or Reasoning(self._vocabulary, spec)
            self._reasonings = {markers: reasoning}
        matcher = self._new_matcher() if self._new_matcher else None
        return Guide(self._vocabulary, matcher, reasoning, rules)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Of processor time. Neither signal has a handler, so the kernel ends the process."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, seconds * _WALL_TIME_FACTOR)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)


def _reason(error: BaseException) -> str:
    if isinstance(error, MemoryError | RecursionError):
        return "The grammar is too large or too deeply nested. Simplify it."
    text = str(error) if isinstance(error, GrammarError) else f"The grammar failed with {error!r}."
    return text.encode(errors="replace").decode()


def _be_nice() -> None:
    """A long compile gives way to the model's threads. Only Linux has a niceness per thread."""
    if sys.platform == "linux":
        with suppress(OSError):
            thread = threading.get_native_id()
            niceness = os.getpriority(os.PRIO_PROCESS, thread) + _COMPILE_NICENESS
            os.setpriority(os.PRIO_PROCESS, thread, niceness)


def _limit_memory() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limit = psutil.Process().memory_info().vms + MAX_MEMORY_BYTES
    with suppress(ValueError, OSError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
