"""The engine's side of structured output: compiled grammars, and each sequence's masks."""

import itertools
import logging
import os
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from contextlib import suppress

import psutil
from msgspec.structs import replace

from paceline.config import EngineArgs
from paceline.config.checkpoint_files import vocabulary_fingerprint
from paceline.config.structured import BACKENDS
from paceline.grammar import protocol
from paceline.grammar.launcher import Launcher, WatchedProcess
from paceline.messages import GrammarSpec
from paceline.process import Channel, Poller

logger = logging.getLogger(__name__)

MAX_IDLE_HOSTS = 32  # the cache of compiled grammars
MAX_COMPILING = 8
MAX_STREAMS_PER_HOST = 32  # past this a grammar gets another host, to use another core

_SLOW_COMPILE_S = 1.0  # after this long, a compile may have to give its place to a new one
_LOOK_INTERVAL_S = 0.5
_FROZEN_AFTER_LOOKS = 4  # at a process that owes an answer and is not working on it
_FROZEN = "stopped answering, as did the one before it"

_TOKENIZER_OPTIONS = (
    "model revision download_dir hf_overrides tokenizer tokenizer_mode tokenizer_revision "
    "generation_config override_generation_config"
)


class CompiledGrammar:
    """The engine's view of one host. It is pending until `is_ready`, or until it has an `error`."""

    def __init__(self, grammar: GrammarSpec | None, backend: str) -> None:
        self.grammar = grammar
        self.backend = backend
        self.is_ready = False
        self.error: str | None = None
        self.first_refusal: str | None = None  # kept while a fallback is tried
        self.channel: Channel[protocol.Event] | None = None
        self.process: WatchedProcess | None = None  # None until the host has started
        self.busy_since = 0.0
        self.num_waiters = 0  # calls of `compile` that have not been abandoned
        self.is_slow = False  # it has given its place to a newer grammar
        self.was_restarted = False  # and has not answered since
        self.streams: dict[int, MaskStream] = {}
        self.unsent = protocol.Asks([], [])
        self.num_unanswered = 0  # messages
        self.mask_seconds = 0.0  # for each mask of the last answer

    @property
    def is_pending(self) -> bool:
        return not self.is_ready and self.error is None


class MaskStream:
    """One sequence's masks. `answer` is the one for the tokens last given to `ask`."""

    def __init__(self, number: int, host: CompiledGrammar, rules: protocol.TokenRules) -> None:
        self.number = number
        self.host = host
        self.answer: protocol.Answer | None = None
        # Enough to bring a new host to the same place, should this one freeze.
        self.rules = rules
        self.token_ids: list[int] = []
        self.drafts: list[int] | None = None  # None before the first ask
        self.is_known_to_host = False


class GrammarService:
    """Starts no process until a request needs one. Only `pump` can wait."""

    def __init__(self, args: EngineArgs) -> None:
        self._config = args.structured_outputs
        options = {name: getattr(args, name) for name in _TOKENIZER_OPTIONS.split()}
        self._setup = protocol.Setup(
            options, vocabulary_fingerprint(args), self._config.compile_timeout
        )
        self._owner_pid = os.getpid()
        self._looked_at = 0.0
        self._folder = os.getcwd()  # the model's path may be relative, and the caller may move
        self._stream_numbers = itertools.count()
        self._reset()

    def _reset(self) -> None:
        self._launchers: dict[str, Launcher] = {}
        self._hosts: dict[GrammarSpec | None, list[CompiledGrammar]] = {}
        self._idle: OrderedDict[CompiledGrammar, None] = OrderedDict()  # least recently used first
        self._queued: deque[CompiledGrammar] = deque()
        self.compiling: list[CompiledGrammar] = []  # oldest first
        self._with_unsent: set[CompiledGrammar] = set()
        self._poller = Poller[CompiledGrammar]()

    def compile(self, grammar: GrammarSpec | None) -> CompiledGrammar:
        """From the cache, or else begun in the background. See also `abandon`."""
        self.pump()  # a cached host may have been killed
        hosts = self._hosts.get(grammar)
        host = hosts[0] if hosts else self._new_host(grammar)
        if host in self._idle:
            self._idle.move_to_end(host)
        host.num_waiters += host.is_pending
        return host

    def abandon(self, host: CompiledGrammar) -> None:
        """A caller of `compile` has stopped waiting. The compile is ended if it was the last."""
        if host.is_pending:
            host.num_waiters = max(host.num_waiters - 1, 0)
            self._retire_if_unused(host)
            self._start_queued()

    def open(self, grammar: GrammarSpec | None, rules: protocol.TokenRules) -> MaskStream:
        """A grammar that has left the cache is compiled again; its first mask is then late."""
        roomy = (h for h in self._hosts.get(grammar, ()) if len(h.streams) < MAX_STREAMS_PER_HOST)
        host = next(roomy, None) or self._new_host(grammar)
        self._idle.pop(host, None)
        stream = MaskStream(next(self._stream_numbers), host, rules)
        host.streams[stream.number] = stream
        return stream

    def ask(self, stream: MaskStream, new_token_ids: list[int], drafts: Iterable[int] = ()) -> None:
        """The last ask must have been answered. This one leaves with the next `pump`."""
        host, stream.answer = stream.host, None
        if host.error is not None:
            stream.answer = protocol.Answer(stream.number, error=host.error)
            return
        stream.token_ids += new_token_ids
        stream.drafts = list(drafts)
        self._queue_ask(stream, new_token_ids)

    def release(self, stream: MaskStream) -> None:
        host = stream.host
        del host.streams[stream.number]
        if host.error is None:
            host.unsent.asks = [ask for ask in host.unsent.asks if ask.stream != stream.number]
            host.unsent.closed.append(stream.number)
            self._with_unsent.add(host)
            self._retire_if_unused(host)

    def pump(self, timeout: float = 0.0) -> None:
        """Send what is due, and take in what arrives first within `timeout` seconds."""
        for host in [host for host in self._with_unsent if host.is_ready]:
            self._with_unsent.remove(host)
            host.num_unanswered += bool(host.unsent.asks)
            host.busy_since = time.monotonic()
            assert host.channel is not None
            host.channel.send(host.unsent)
            host.unsent = protocol.Asks([], [])
        for channel, host in self._poller.readable(self._poller.wait(timeout)):
            self._receive(host, channel)
        if (now := time.monotonic()) - self._looked_at >= _LOOK_INTERVAL_S:
            self._looked_at = now
            self._replace_frozen()
        self._start_queued()

    def close(self) -> None:
        """End every process. The service can be used again."""
        if os.getpid() != self._owner_pid:  # they belong to the process that this is a fork of
            return
        for host in self._all_hosts():
            host.error = host.error or "The engine dropped its requests. Send this one again."
            self._disconnect(host)
        for launcher in self._launchers.values():
            launcher.close()
        self._reset()

    def _all_hosts(self) -> list[CompiledGrammar]:
        return [host for hosts in self._hosts.values() for host in hosts]

    def _new_host(self, grammar: GrammarSpec | None) -> CompiledGrammar:
        chosen = self._config.backend
        backend = BACKENDS[0] if chosen == "auto" else chosen
        host = CompiledGrammar(grammar, protocol.NO_BACKEND if grammar is None else backend)
        self._hosts.setdefault(grammar, []).append(host)
        self._queued.append(host)
        self._start_queued()
        return host

    def _queue_ask(self, stream: MaskStream, new_token_ids: list[int]) -> None:
        ask = protocol.Ask(stream.number, new_token_ids, None, stream.drafts or [])
        if not stream.is_known_to_host:
            ask.token_ids, ask.rules = list(stream.token_ids), stream.rules
            stream.is_known_to_host = True
        stream.host.unsent.asks.append(ask)
        self._with_unsent.add(stream.host)

    def _next_to_compile(self) -> CompiledGrammar | None:
        """Slow compiles must not keep a quick one waiting, so a newcomer may displace one.

        The displaced one queues to start over. The older half are never displaced, so every
        compile ends.
        """
        if len(self.compiling) < MAX_COMPILING:
            return self._queued.popleft()
        long_ago = time.monotonic() - _SLOW_COMPILE_S
        younger = self.compiling[MAX_COMPILING // 2 :]
        slow = [host for host in younger if host.process and host.busy_since < long_ago]
        newcomers = (host for host in self._queued if not host.is_slow)
        if not slow or (newcomer := next(newcomers, None)) is None:
            return None
        slow[-1].is_slow = True
        self._disconnect(slow[-1])
        self._queued.append(slow[-1])
        self._queued.remove(newcomer)
        return newcomer

    def _start_queued(self) -> None:
        while self._queued and (host := self._next_to_compile()):
            self.compiling.append(host)
            try:
                host.channel = self._launcher(host.backend).new_host()
            except OSError as error:
                self._fail(host, f"A grammar process could not be started: {error}.")
                continue
            self._poller.add(host.channel, host)

    def _launcher(self, backend: str) -> Launcher:
        if backend not in self._launchers:
            self._launchers[backend] = Launcher(replace(self._setup, backend=backend), self._folder)
        return self._launchers[backend]

    def _close_launcher(self, backend: str, fault: str) -> None:
        """Its hosts end with it. Those in use start again, under a new launcher."""
        for host in self._all_hosts():
            if host.backend == backend and host.channel is not None:
                self._restart(host, fault)
        self._launchers.pop(backend).close()

    def _receive(self, host: CompiledGrammar, channel: Channel[protocol.Event]) -> None:
        events = channel.receive()
        if events is None and host.process is None:  # the launcher died before it forked
            self._close_launcher(host.backend, "did not start. See the engine's log")
        elif events is None:
            self._fail(host, self._cause_of_death(host))
        for event in events or ():
            if host.channel is not channel:
                return
            if isinstance(event, protocol.Answers):
                self._take_answers(host, event)
            elif isinstance(event, protocol.Started):
                host.busy_since = time.monotonic()
                with suppress(psutil.NoSuchProcess):  # its socket will report that
                    host.process = WatchedProcess(event.pid)
                # Not sooner, or a host could be compiling before there is a way to kill it.
                channel.send(protocol.Compile(host.grammar))
                if launcher := self._launchers.get(host.backend):
                    launcher.has_loaded, launcher.watched.num_idle_looks = True, 0
            elif isinstance(event, protocol.Compiled):
                host.is_ready, host.num_waiters = True, 0
                host.was_restarted &= bool(host.streams)
                self.compiling.remove(host)
                self._retire_if_unused(host)
            else:
                self._fall_back(host, event)

    def _take_answers(self, host: CompiledGrammar, event: protocol.Answers) -> None:
        host.num_unanswered -= 1
        host.mask_seconds = event.seconds / len(event.answers)
        host.was_restarted = False
        if host.process is not None:
            host.process.num_idle_looks = 0
        for answer in event.answers:
            if stream := host.streams.get(answer.stream):
                stream.answer = answer

    def _replace_frozen(self) -> None:
        """The kernel ends a process that computes for too long, but not one that does nothing.

        Looks are counted, and not seconds, so that a pause of the engine itself does not count.
        """
        for host in self._all_hosts():
            if host.process is not None and (host.num_unanswered or not host.is_ready):
                host.process.look()
                if host.process.num_idle_looks >= _FROZEN_AFTER_LOOKS:
                    logger.warning("A grammar process has stopped answering, and is killed.")
                    self._restart(host, _FROZEN)
        for backend in {host.backend for host in self.compiling if host.process is None}:
            if launcher := self._launchers.get(backend):
                launcher.watched.look(may_sleep=not launcher.has_loaded)
                if launcher.watched.num_idle_looks >= _FROZEN_AFTER_LOOKS:
                    logger.warning("A grammar launcher has stopped answering, and is killed.")
                    self._close_launcher(backend, _FROZEN)

    def _restart(self, host: CompiledGrammar, fault: str) -> None:
        """Compile in a new process, and repeat the open asks. A second fault in a row is final."""
        if host.was_restarted:
            self._fail(host, f"The {host.backend} backend's process {fault}.")
            return
        if not host.streams and not host.num_waiters:
            self._forget(host)
            return
        self._disconnect(host)
        host.is_ready, host.was_restarted = False, True
        host.unsent, host.num_unanswered = protocol.Asks([], []), 0
        for stream in host.streams.values():
            stream.is_known_to_host = False
            if stream.answer is None and stream.drafts is not None:
                self._queue_ask(stream, [])
        self._queued.appendleft(host)

    def _fall_back(self, host: CompiledGrammar, refusal: protocol.Refused) -> None:
        host.first_refusal = host.first_refusal or refusal.reason
        may_fall_back = host.grammar is not None and host.grammar.may_fall_back
        if self._config.backend == "auto" and may_fall_back and refusal.fallbacks:
            self._disconnect(host)
            host.backend = refusal.fallbacks[0]
            self._queued.appendleft(host)
        else:
            self._fail(host, host.first_refusal)

    def _cause_of_death(self, host: CompiledGrammar) -> str:
        limit = self._config.compile_timeout
        work = "Computing a mask for the grammar" if host.is_ready else "Compiling the grammar"
        # `busy_since` can be a step late, and the limit is on processor time.
        if time.monotonic() - host.busy_since > limit / 2:
            return (
                f"{work} took over {limit:g} s, or too much memory. Simplify it, or raise "
                "compile_timeout in structured_outputs_config."
            )
        return f"{work} ran out of memory, or crashed the {host.backend} backend. Simplify it."

    def _retire_if_unused(self, host: CompiledGrammar) -> None:
        """A compiled grammar goes to the cache, and one that is still compiling is ended."""
        if host.streams or host.num_waiters:
            return
        if not host.is_ready:
            self._fail(host, "Nothing waits for this grammar any more.")
            return
        self._idle[host] = None
        if len(self._idle) > MAX_IDLE_HOSTS:
            self._forget(next(iter(self._idle)))

    def _fail(self, host: CompiledGrammar, error: str) -> None:
        self._forget(host)
        host.error = error if host.is_ready else host.first_refusal or error
        for stream in host.streams.values():
            stream.answer = protocol.Answer(stream.number, error=host.error)

    def _forget(self, host: CompiledGrammar) -> None:
        self._disconnect(host)
        if host in self._queued:
            self._queued.remove(host)
        self._idle.pop(host, None)
        self._with_unsent.discard(host)
        self._hosts[host.grammar].remove(host)
        if not self._hosts[host.grammar]:
            del self._hosts[host.grammar]

    def _disconnect(self, host: CompiledGrammar) -> None:
        """Ends the host's process. One that has yet to start finds its socket closed."""
        if host in self.compiling:
            self.compiling.remove(host)
        if host.process is not None:
            host.process.kill()
        if host.channel is not None:
            self._poller.remove(host.channel)
            host.channel.close()
        host.channel = host.process = None
