"""`LLMEngine`: an engine in the caller's process, which the caller steps."""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from prometheus_client import CollectorRegistry

from paceline import checks
from paceline.api.progress import Progress
from paceline.compat.metrics import Metric, snapshot
from paceline.compat.model_config import ModelConfig
from paceline.compat.scripts import EngineCore, ShardedStateLoader
from paceline.compat.trainers import ModelExecutor
from paceline.config import EngineArgs
from paceline.config.commits import pin_commits
from paceline.config.option_types import Text
from paceline.config.parallel import NOT_IN_LOCKSTEP, runs_in_lockstep
from paceline.exceptions import EngineDeadError, PacelineError, ValidationError, WeightUpdateError
from paceline.inputs import PromptType, TokensPrompt
from paceline.lora.request import LoRARequest
from paceline.messages import AdapterSpec, EngineStats
from paceline.outputs import RequestOutput
from paceline.process.heap import import_torch
from paceline.replicas.local_engine import LocalEngine, require_one_replica, run_now
from paceline.replicas.sleep import Sleep, check_sleep, check_tags
from paceline.replicas.weights import Weights
from paceline.requests.admission import CheckedParams
from paceline.requests.beams import BeamSearch, BeamSearchOutput, step_params
from paceline.requests.constraints import refusal
from paceline.requests.front_end import FrontEnd, ModelText, checked_copy, has_local_worker
from paceline.requests.metrics import ReplicaMetrics, Series
from paceline.requests.observer import Observer
from paceline.requests.pooling import PoolingJob, PoolingOptions
from paceline.requests.prompts import ChatOptions, Prompt, for_each
from paceline.requests.request import Request
from paceline.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams
from paceline.text.tokenizer import Tokenizer
from paceline.transfer.commands import Wake

if TYPE_CHECKING:
    from paceline.engine.core import Engine

T = TypeVar("T")
_GRAMMAR_POLL_S = 0.001
_MEDIA_HEAD_START = 8  # prompts; as many are decoded at once


class LLMEngine:
    """Any thread may call it; calls take turns. An interrupted step drops every open request."""

    def __init__(self, engine_args: EngineArgs) -> None:
        self.args = checked_copy(engine_args)
        require_one_replica(self.args)
        pin_commits(self.args, meanwhile=import_torch if has_local_worker(self.args) else None)
        self._text = model = ModelText.load(self.args)
        self._local = LocalEngine(self.args)
        self._release = weakref.finalize(self, self._local.release)
        self.info = self._local.info
        self.vocab_size = model.vocab_size
        self.tokenizer = model.tokenizer
        self.default_sampling_params = model.generation.sampling_defaults
        try:
            self._front = FrontEnd(self.args, model, self.info)
        except BaseException:
            self._release()
            raise
        self._local.tracker = self._front.tracker
        self.supported_tasks = self._front.tasks
        self._lock = threading.RLock()
        self._request_ids = map(str, itertools.count())
        self._sleep = Sleep()
        self._needs_recovery = False
        self._ready: dict[Request, None] = {}  # those with an output that `step` has not returned
        pools = model.pooling is not None
        self.model_config = ModelConfig(self.args, model.config.fields, self.info, pools)
        self.vllm_config = SimpleNamespace(model_config=self.model_config)
        self._registry, self._metrics = CollectorRegistry(), None
        if not self.args.disable_log_stats:
            series = Series(self._registry, {}, self.model_config.served_model_name, 0)
            self._metrics = ReplicaMetrics(series, self.args, self.info, self.info.max_model_len)
            self.add_observer(self._metrics)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
    ) -> None:
        with self._lock:
            [request] = self._admit(
                [request_id], [prompt], [params], [priority], tokenization_kwargs
            )
            self._attach_adapters([request], [lora_request])
        self._check_grammars([request])
        self._submit(request)

    def step(self) -> list[RequestOutput]:
        """Run one step, and return the outputs that are ready, which may be none."""
        with self._changing(needs_engine=True):
            ready, self._ready = self._ready | self._local.step(), {}
            return [request.take() for request in ready]

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Aborted requests give no further output. Unknown ids are ignored."""
        names = {request_ids} if isinstance(request_ids, str) else set(request_ids)
        with self._changing():
            self._local.abort(self._front.tracker.find(names))
            self._ready = {r: None for r in self._ready if r.request_id not in names}

    def has_unfinished_requests(self) -> bool:
        return bool(self._front.tracker.requests or self._ready)

    def get_num_unfinished_requests(self) -> int:
        with self._lock:
            return len(self._front.tracker.requests) + sum(r.finished for r in self._ready)

    def get_tokenizer(self) -> Tokenizer:
        return self._front.prompts.tokenizer_for("get_tokenizer")

    @property
    def stats(self) -> EngineStats:
        with self._lock:
            self._recover()
            return self._local.stats()

    def get_metrics(self) -> list[Metric]:
        """The series that a server has at /metrics."""
        if self._metrics is None:
            raise ValidationError("No metrics are kept. Start with disable_log_stats=False.")
        with self._lock:
            self._metrics.on_scrape(self.stats, self._sleep.level, not self.is_sleeping(), 0)
            return snapshot(self._registry.collect())

    def add_observer(self, observer: Observer) -> None:
        self._front.tracker.observers.append(observer)

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Returns False while requests are running, unless those are to be computed again."""
        with self._lock:
            if self.is_sleeping():
                self._recover()
                return True
            self._change_weights(lambda weights: weights.settle())
            with self._changing():
                if reset_running_requests:
                    self._drive(self._local.recompute())
                return self._live_engine().reset_prefix_cache()

    def sleep(self, level: int = 1, mode: Literal["abort", "keep"] = "abort") -> None:
        """Free the weights and the cache. Open requests are aborted, or kept to go on."""
        check_sleep(level, mode, ("abort", "keep"))
        with self._lock:
            stays = self._change_weights(lambda w: w.plan_sleep(level, self._sleep.has_engines))
            with self._changing():
                if mode == "abort":
                    self.abort_request(list(self._front.tracker.requests))
                self._sleep.begin(level)
                self._sleep.has_engines = stays
                self._drive(self._local.fall_asleep(level, stays))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """It serves again once both tags have been named. If waking fails, it stays asleep."""
        check_tags(tags)
        local, sleep = self._local, self._sleep
        with self._lock:
            self._recover()
            if not sleep.level:
                return
            named = sleep.sleeping_among(tags)
            if sleep.has_engines and "weights" in named and local.has_new_files():
                sleep.has_engines = False
                local.release()
            if sleep.has_engines:
                run_now(local.control(Wake(named)))
            sleep.tags -= set(named)
            if not sleep.has_engines and sleep.calls_for_engines(local.weights.has_trainer):
                self._ready |= local.restore(self._text, sleep.level)
                sleep.has_engines = True
                # At exit the newest finalizer runs first. Register ours again, or the new device's
                # own would close it before `release` can wait for it.
                self._release.detach()
                self._release = weakref.finalize(self, local.release)
            if not sleep.tags:
                self._change_weights(lambda weights: weights.note_wake())
                sleep.end()

    @property
    def model_executor(self) -> ModelExecutor:
        """vLLM's way to the worker, for a trainer in this process."""
        with self._lock:
            if (worker := self._live_engine().local_worker) is None:
                raise ValidationError(
                    "This engine's workers run in other processes, so there is no driver_worker. "
                    "Use collective_rpc, or weight_transfer_config."
                )
            worker.weight_keeper.lock = self._lock
            return ModelExecutor(worker, self.collective_rpc)

    @property
    def engine_core(self) -> EngineCore:
        """Where vLLM's scripts look for `save_sharded_state`."""
        return EngineCore(self.save_sharded_state)

    def save_sharded_state(
        self, path: str | os.PathLike[str], pattern: str | None = None, max_size: int | None = None
    ) -> None:
        """Write the weights for `load_format="sharded_state"`, in files of up to `max_size` bytes.

        The caller copies the model's other files, such as config.json.
        """
        folder = Path(checks.convert("path", path, Text)).expanduser()
        if pattern is not None:
            checks.choice("pattern", pattern, (ShardedStateLoader.TP_ONLY_PATTERN,))
        if max_size is not None:
            checks.integer("max_size", max_size, 1)
        with self._lock:
            self._recover()
            self._local.save_weights(folder, max_size)

    def is_sleeping(self) -> bool:
        return bool(self._sleep.level)

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        read_only: bool = False,
    ) -> list[Any]:
        """Call a worker's method, or a function that takes a worker, on every rank."""
        with self._lock:
            engine = self._live_engine()
            self._local.version.note_call(method, read_only)
            return engine.collective_rpc(
                method, timeout, tuple(args), dict(kwargs or {}), read_only
            )

    def shutdown(self) -> None:
        """Free the model and its cache. Dropping the last reference does the same."""
        with self._lock:
            self._forget_requests()
            self._release()

    def _generate(
        self,
        prompts: Sequence[Any],
        params: Sequence[Any],
        priorities: Sequence[Any],
        lora_requests: Sequence[Any],
        tokenization_kwargs: Mapping[str, Any] | None,
        progress: Progress,
    ) -> list[RequestOutput]:
        """`LLM.generate`. Outputs of requests that came by `add_request` are kept for `step`."""
        with self._lock:
            in_use = self._front.tracker.requests
            free_ids = (name for name in self._request_ids if name not in in_use)
            ids = list(itertools.islice(free_ids, len(prompts)))

            def admit(part: slice) -> list[Request]:
                batch = ids[part], prompts[part], params[part], priorities[part]
                kind = RequestOutputKind.FINAL_ONLY
                requests = self._admit(*batch, tokenization_kwargs, part.start, output_kind=kind)
                self._attach_adapters(requests, lora_requests[part], part.start)
                self._check_grammars(requests, part.start)
                return requests

            # A refusal of a later part drops every open request, so there must be no others.
            is_whole = self.info.uses_host or in_use or self._ready
            return self._run(
                map(admit, [slice(0, None)] if is_whole else _parts(prompts)), progress
            )

    def _search_beams(
        self,
        prompts: Sequence[Any],
        params: BeamSearchParams,
        priorities: Sequence[Any],
        lora_requests: Sequence[Any],
    ) -> list[BeamSearchOutput]:
        """`LLM.beam_search`. The beams of all the prompts share each step."""
        step, tokenizer = step_params(params, self.args), self.get_tokenizer()
        count, searches = len(prompts), list[BeamSearch]()
        with self._lock:
            for request in self._admit(["beam"] * count, prompts, [step] * count, priorities, None):
                checks.unsupported("media in beam search", request.sequences[0].media or None)
                start = TokensPrompt(prompt_token_ids=request.prompt_token_ids)
                if salt := request.sequences[0].cache_salt:
                    start["cache_salt"] = salt
                ends, longest = self._text.eos_token_ids, self.info.max_model_len
                searches.append(BeamSearch(start, params, ends, longest))
            while any(beams := [search.prompts() for search in searches]):
                owners = [index for index, own in enumerate(beams) for _ in own]
                outputs = self._generate(
                    list(itertools.chain(*beams)),
                    [step] * len(owners),
                    [priorities[index] for index in owners],
                    [lora_requests[index] for index in owners],
                    None,
                    Progress(len(owners), False),
                )
                rest = iter(outputs)
                for search, own in zip(searches, beams, strict=True):
                    search.advance(list(itertools.islice(rest, len(own))))
        found = [BeamSearchOutput(search.best()) for search in searches]
        for beam in (beam for output in found for beam in output.sequences):
            beam.text = tokenizer.decode(beam.tokens, params.skip_special_tokens)
        return found

    def _pool(self, job: PoolingJob[T], use_tqdm: bool | Callable[..., Any]) -> list[T]:
        """`LLM.embed`, `classify` and `score`."""
        self._run(iter([job.requests]), Progress(len(job.requests), use_tqdm))
        return job.outputs()

    def _run(self, parts: Iterator[Sequence[Request]], progress: Progress) -> list[RequestOutput]:
        """Each part after the first is taken once a step has been launched."""
        added, ours, outputs = next(parts), dict[Request, None](), dict[Request, RequestOutput]()
        with progress, self._changing(needs_engine=True):
            while added or len(outputs) < len(ours):
                for request in added:
                    ours[request] = None
                    self._submit(request)
                for request in self._local.step():
                    if request in ours:  # taken now, while the device is busy
                        outputs[request] = request.take()
                        progress.add(request)
                    else:
                        self._ready[request] = None
                added = next(parts, ())
        return [outputs[request] for request in ours]

    def _render_chats(self, chats: Sequence[Any], options: ChatOptions) -> list[Any]:
        """For `LLM.chat`."""
        self._front.require("generate")
        return for_each(len(chats), lambda i: self._front.media.render_chat(chats[i], options))

    def _admit(
        self,
        request_ids: Sequence[str],
        prompts: Sequence[Any],
        params: Sequence[Any],
        priorities: Sequence[Any],
        tokenization_kwargs: Mapping[str, Any] | None,
        first: int = 0,
        **overrides: Any,
    ) -> list[Request]:
        """Admit all of a batch or none. `overrides` replace fields of each of the params."""
        self._usable_engine()
        self._front.require("generate")
        reader, admission = self._front.prompts, self._front.admission
        add_special_tokens, truncation = _read_tokenization(tokenization_kwargs)
        overrides |= truncation
        checked: dict[int, CheckedParams] = {}  # most batches share one params object

        def read_prompt(index: int) -> Prompt:
            prompt, key = reader.read(prompts[index]), id(params[index])
            if key not in checked:
                checked[key] = admission.check_params(params[index], **overrides)
            if prompt.token_ids is None and checked[key].params.truncate_prompt_tokens is None:
                reader.refuse_overlong(prompt.text or "")
            return prompt

        def admit(index: int) -> Request:
            own = checked[id(params[index])]
            return admission.admit(request_ids[index], read[index], own, priority=priorities[index])

        read = for_each(len(prompts), read_prompt, first)
        with self._front.media.loading(read, add_special_tokens) as wait_for:
            for_each(len(prompts), wait_for, first)
        reader.tokenize(read, add_special_tokens)
        return for_each(len(prompts), admit, first)

    def _attach_adapters(
        self, requests: list[Request], lora_requests: Sequence[Any], first: int = 0
    ) -> None:
        finder, found = self._front.adapters, dict[int, AdapterSpec]()

        def attach(index: int) -> None:
            if (wanted := lora_requests[index]) is None:
                return
            if id(wanted) not in found:
                found[id(wanted)] = adapter = finder.find(wanted)
                if adapter not in finder.accepted:
                    finder.note_check(adapter, self._usable_engine().check_adapter(adapter))
            requests[index].use_adapter(wanted, found[id(wanted)])

        for_each(len(requests), attach, first)

    def _check_grammars(self, requests: list[Request], first: int = 0) -> None:
        """Wait until each has compiled, leaving the lock free for a thread that is stepping."""
        specs = [request.sequences[0].grammar for request in requests]
        if runs_in_lockstep(self.args) and any(
            [*specs, *(r.sequences[0].reasoning for r in requests)]
        ):
            raise ValidationError(f"A constraint or a budget for reasoning {NOT_IN_LOCKSTEP}")
        if not any(specs):
            return
        with self._changing(needs_engine=True):
            service = self._usable_engine().grammars
            grammars = [spec and service.compile(spec) for spec in specs]

        def check(index: int) -> None:
            while (grammar := grammars[index]) and grammar.is_pending:
                time.sleep(_GRAMMAR_POLL_S)
                with self._changing(needs_engine=True):
                    service.pump()
            if grammar and grammar.error is not None:
                raise refusal(grammar.error)

        try:
            for_each(len(requests), check, first)
        finally:  # after a refusal or Ctrl-C, the others need not finish
            with self._lock:
                for grammar in grammars:
                    if grammar:
                        service.abandon(grammar)

    def _submit(self, request: Request) -> None:
        with self._lock:
            self._local.version.admit(request)
            self._front.tracker.check_id_is_free(request.request_id)
            with self._changing(needs_engine=True):
                self._local.add(request)

    @contextmanager
    def _changing(self, needs_engine: bool = False) -> Iterator[None]:
        """For a block that changes state. If it is interrupted, every open request is dropped."""
        with self._lock:
            self._recover()
            if needs_engine:
                self._usable_engine()
            try:
                yield
            except BaseException:
                self._needs_recovery = True
                self._forget_requests()
                raise

    def _usable_engine(self) -> "Engine":
        """Awake, and on committed weights. To use the engine commits an implicit update."""
        engine, weights = self._live_engine(), self._local.weights
        self._sleep.require_awake()
        self._local.notice_loading()
        if weights.update == "explicit":
            raise WeightUpdateError("An update is open. Call finish_weight_update first.")
        if weights.update is not None:
            self._drive(weights.settle())
        weights.require_present()
        return engine

    def _live_engine(self) -> "Engine":
        self._recover()
        self._sleep.require_engines()
        assert self._local.core is not None
        return self._local.core

    def _change_weights(self, step: Callable[[Weights], Coroutine[Any, Any, T]]) -> T:
        with self._lock:
            self._recover()
            self._local.notice_loading()
            return self._drive(step(self._local.weights))

    def _drive(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return run_now(coroutine)
        except PacelineError:
            raise
        except BaseException:  # it may have been in a step
            self._needs_recovery = True
            raise
        finally:
            self._ready, self._local.drained = self._ready | self._local.drained, {}

    def _recover(self) -> None:
        if not self._release.alive:
            raise EngineDeadError("The engine has been shut down. Make a new one.")
        if self._needs_recovery:
            self._forget_requests()
            self._local.clear()
            self._needs_recovery = False

    def _forget_requests(self) -> None:
        self._front.tracker.clear()
        self._ready = {}


def _parts(prompts: Sequence[Any]) -> list[slice]:
    """With many images, the device starts on the first few while the host decodes the rest."""
    ends = [
        end
        for end, prompt in enumerate(prompts, 1)
        if isinstance(prompt, Mapping) and prompt.get("multi_modal_data") is not None
    ]
    if len(ends) < 2 * _MEDIA_HEAD_START:
        return [slice(0, None)]
    # Each part is twice the last, so that it is decoded while the device works on those before.
    counts = (_MEDIA_HEAD_START * (2**power - 1) for power in itertools.count(1))
    cuts = [ends[count - 1] for count in itertools.takewhile(len(ends).__gt__, counts)]
    return [slice(*pair) for pair in itertools.pairwise([0, *cuts, None])]


def pooling_options(tokenization_kwargs: Mapping[str, Any] | None, keep: Any) -> PoolingOptions:
    add_special_tokens, overrides = _read_tokenization(tokenization_kwargs, "padding")
    if keep is not None:
        overrides.setdefault("truncate_prompt_tokens", keep)
    return PoolingOptions(add_special_tokens=add_special_tokens, overrides=overrides)


def _read_tokenization(given: Mapping[str, Any] | None, *more: str) -> tuple[bool, dict[str, Any]]:
    """Whether to add special tokens, and the fields to override in the params."""
    keys = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side", *more)
    if given is not None and not (isinstance(given, Mapping) and given.keys() <= set(keys)):
        expected = f"a dict with no keys but {', '.join(keys)}"
        raise checks.wrong("tokenization_kwargs", expected, given)
    options = {key: value for key, value in (given or {}).items() if value is not None}
    return options.pop("add_special_tokens", True), options
