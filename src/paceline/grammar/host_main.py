"""A launcher process, which `Launcher` starts.

It loads the tokenizer and one backend, once. For each socket that the engine then passes it, it
forks a host, which takes milliseconds. A host compiles one grammar and computes its masks.
"""

import gc
import os
import signal
import socket
import traceback

import msgspec

from paceline.config import EngineArgs, ModelConfig
from paceline.config.checkpoint_files import changed_files, vocabulary_fingerprint
from paceline.config.generation import GenerationConfig
from paceline.grammar.backends import BACKENDS
from paceline.grammar.backends.base import Backend
from paceline.grammar.host import Host, time_limit
from paceline.grammar.protocol import NO_BACKEND, Command, Setup
from paceline.grammar.vocabulary import Vocabulary
from paceline.process import Channel, run_child
from paceline.process.heap import collector_paused
from paceline.text.auto import load_tokenizer

_LOAD_LIMIT_S = 60


def load_vocabulary(args: EngineArgs) -> Vocabulary:
    config = ModelConfig.load(args)
    tokenizer = load_tokenizer(args, config.files)
    eos_ids = GenerationConfig.load(args, config).ending_ids(
        tokenizer.eos_token_id, config.vocab_size
    )
    return Vocabulary(tokenizer, config.vocab_size, eos_ids)


def _load_backend(name: str, vocabulary: Vocabulary) -> Backend | str:
    """The backend, or why there is none."""
    kind = BACKENDS[name]
    try:
        return kind(vocabulary)
    except BaseException as error:  # a Rust panic is not an Exception
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == kind.module
        state = "is not installed" if is_missing else f"failed to load ({error!r})"
        return f"The {name} backend's library {state}. Run {kind.install}."


def _launch_hosts(engine: socket.socket, setup: Setup) -> None:
    with time_limit(_LOAD_LIMIT_S):
        vocabulary = load_vocabulary(args := EngineArgs(**setup.options))
    # Masks over another vocabulary would allow the wrong tokens.
    changed = changed_files(setup.files, vocabulary_fingerprint(args))
    backend: Backend | str | None = None
    while descriptors := socket.recv_fds(engine, 1, 1)[1]:
        if changed:
            backend = (
                f"The tokenizer's {changed[0]} has changed since the engine started. "
                "Restore it, or start the engine again."
            )
        elif setup.backend != NO_BACKEND and not isinstance(backend, Backend):
            with time_limit(_LOAD_LIMIT_S), collector_paused():
                backend = _load_backend(setup.backend, vocabulary)
            gc.freeze()  # a collection in a host would copy every page that it walks
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    engine.close()
                    Host(Channel(connection, Command), setup, vocabulary, backend).serve()
                finally:
                    os._exit(0)


def main(engine: Channel[None], setup: str) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # hosts are reaped as they exit
    try:
        _launch_hosts(engine.socket, msgspec.json.decode(setup, type=Setup))
    except ConnectionError:
        pass
    except Exception:
        traceback.print_exc()
    # The engine has gone, so its hosts go too, even in the middle of a compile.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    run_child(main, None, forks=True)
