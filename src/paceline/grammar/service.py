"""The engine's side of structured output: compiled grammars, and each sequence's masks."""

import itertools
import os
import select
import time
from collections import OrderedDict, deque
from collections.abc import Iterable

from msgspec.structs import replace

from paceline.config import EngineArgs
from paceline.config.structured import BACKENDS
from paceline.grammar import protocol
from paceline.grammar.launcher import Launcher, Link
from paceline.messages import GrammarSpec

MAX_IDLE_HOSTS = 32  # the cache of compiled grammars
MAX_COMPILING = 8
MAX_STREAMS_PER_HOST = 32  # past this a grammar gets another host, to use another core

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
        self.link: Link | None = None
        self.busy_since: float | None = None  # None until the host has started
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
        self.unsent_rules: protocol.TokenRules | None = rules
        self.answer: protocol.Answer | None = None


class GrammarService:
    """Starts no process until a request needs one. Only `pump` can wait."""

    def __init__(self, args: EngineArgs) -> None:
        self._config = args.structured_outputs
        options = {name: getattr(args, name) for name in _TOKENIZER_OPTIONS.split()}
        self._setup = protocol.Setup(options, self._config.compile_timeout)
        self._folder = os.getcwd()  # the model's path may be relative, and the caller may move
        self._stream_numbers = itertools.count()
        self._reset()

    def _reset(self) -> None:
        self._launchers: dict[str, Launcher] = {}
        self._hosts: dict[GrammarSpec | None, list[CompiledGrammar]] = {}
        self._idle: OrderedDict[CompiledGrammar, None] = OrderedDict()  # least recently used first
        self._queued: deque[CompiledGrammar] = deque()
        self.compiling: set[CompiledGrammar] = set()
        self._with_unsent: set[CompiledGrammar] = set()
        self._by_descriptor: dict[int, CompiledGrammar] = {}
        self._poll = select.poll()

    def compile(self, grammar: GrammarSpec | None) -> CompiledGrammar:
        """From the cache, or else begun in the background."""
        self.pump()  # a cached host may have been killed
        hosts = self._hosts.get(grammar)
        if not hosts:
            return self._new_host(grammar)
        if hosts[0] in self._idle:
            self._idle.move_to_end(hosts[0])
        return hosts[0]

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
        ask = protocol.Ask(stream.number, new_token_ids, stream.unsent_rules, list(drafts))
        host.unsent.asks.append(ask)
        stream.unsent_rules = None
        self._with_unsent.add(host)

    def release(self, stream: MaskStream) -> None:
        host = stream.host
        del host.streams[stream.number]
        if host.error is None:
            host.unsent.asks = [ask for ask in host.unsent.asks if ask.stream != stream.number]
            host.unsent.closed.append(stream.number)
            self._with_unsent.add(host)
            self._cache_if_idle(host)

    def pump(self, timeout: float = 0.0) -> None:
        """Send what is due, and take in what arrives first within `timeout` seconds."""
        for host in [host for host in self._with_unsent if host.is_ready]:
            self._with_unsent.remove(host)
            host.num_unanswered += bool(host.unsent.asks)
            host.busy_since = time.monotonic()
            self._send(host, host.unsent)
            host.unsent = protocol.Asks([], [])
        for descriptor, events in self._poll.poll(timeout * 1000):
            found = self._by_descriptor.get(descriptor)
            if found is None or (link := found.link) is None:
                continue  # evicted just now
            if events & select.POLLOUT:
                link.flush()
                if not link.outbox:
                    self._poll.modify(descriptor, select.POLLIN)
            self._receive(found, link)
        self._start_queued()

    def close(self) -> None:
        """End every process. The service can be used again."""
        for host in [host for hosts in self._hosts.values() for host in hosts]:
            host.error = host.error or "The engine dropped its requests. Send this one again."
            if host.link is not None:
                host.link.socket.close()
        for launcher in self._launchers.values():
            launcher.close()
        self._reset()

    def _new_host(self, grammar: GrammarSpec | None) -> CompiledGrammar:
        chosen = self._config.backend
        backend = BACKENDS[0] if chosen == "auto" else chosen
        host = CompiledGrammar(grammar, protocol.NO_BACKEND if grammar is None else backend)
        self._hosts.setdefault(grammar, []).append(host)
        self._queued.append(host)
        self._start_queued()
        return host

    def _start_queued(self) -> None:
        while self._queued and len(self.compiling) < MAX_COMPILING:
            host = self._queued.popleft()
            self.compiling.add(host)
            try:
                host.link = self._launcher(host.backend).new_host()
            except OSError as error:
                self._fail(host, f"A grammar process could not be started: {error}.")
                continue
            self._by_descriptor[host.link.socket.fileno()] = host
            self._poll.register(host.link.socket, select.POLLIN)
            self._send(host, protocol.Compile(host.grammar))

    def _launcher(self, backend: str) -> Launcher:
        if backend in self._launchers and self._launchers[backend].has_exited():
            self._launchers.pop(backend).close()
        if backend not in self._launchers:
            self._launchers[backend] = Launcher(replace(self._setup, backend=backend), self._folder)
        return self._launchers[backend]

    def _send(self, host: CompiledGrammar, command: protocol.Command) -> None:
        assert host.link is not None
        host.link.send(command)
        if host.link.outbox:
            self._poll.modify(host.link.socket, select.POLLIN | select.POLLOUT)

    def _receive(self, host: CompiledGrammar, link: Link) -> None:
        events = link.receive()
        if events is None:
            self._fail(host, self._cause_of_death(host))
        for event in events or ():
            if isinstance(event, protocol.Answers):
                host.num_unanswered -= 1
                host.mask_seconds = event.seconds / len(event.answers)
                for answer in event.answers:
                    if stream := host.streams.get(answer.stream):
                        stream.answer = answer
            elif isinstance(event, protocol.Started):
                host.busy_since = time.monotonic()
            elif isinstance(event, protocol.Compiled):
                host.is_ready = True
                self.compiling.remove(host)
                self._cache_if_idle(host)
            else:
                self._fall_back(host, event)

    def _fall_back(self, host: CompiledGrammar, refusal: protocol.Refused) -> None:
        host.first_refusal = host.first_refusal or refusal.reason
        may_fall_back = host.grammar is not None and host.grammar.may_fall_back
        if self._config.backend == "auto" and may_fall_back and refusal.fallbacks:
            self._disconnect(host)
            host.backend, host.busy_since = refusal.fallbacks[0], None
            self._queued.appendleft(host)
        else:
            self._fail(host, host.first_refusal)

    def _cause_of_death(self, host: CompiledGrammar) -> str:
        limit = self._config.compile_timeout
        work = "Computing a mask for the grammar" if host.is_ready else "Compiling the grammar"
        if host.busy_since is None:
            return f"The {host.backend} backend's process did not start. See the engine's log."
        # `busy_since` can be a step late, and the limit is on processor time.
        if time.monotonic() - host.busy_since > limit / 2:
            return (
                f"{work} took over {limit:g} s, or too much memory. Simplify it, or raise "
                "compile_timeout in structured_outputs_config."
            )
        return f"{work} ran out of memory, or crashed the {host.backend} backend. Simplify it."

    def _cache_if_idle(self, host: CompiledGrammar) -> None:
        if host.is_ready and not host.streams:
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
        self._idle.pop(host, None)
        self._with_unsent.discard(host)
        self._hosts[host.grammar].remove(host)
        if not self._hosts[host.grammar]:
            del self._hosts[host.grammar]

    def _disconnect(self, host: CompiledGrammar) -> None:
        self.compiling.discard(host)
        link, host.link = host.link, None
        if link is not None:
            del self._by_descriptor[link.socket.fileno()]
            self._poll.unregister(link.socket)
            link.socket.close()
