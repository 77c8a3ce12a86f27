"""From a prompt that has images or video to its token ids and its `Media`.

There are two steps. Placing fetches the files and reads only their headers, which gives the token
ids. Decoding gives the pixels. So counting tokens decodes nothing, nor does a prompt that is too
long, and the server knows what memory to reserve in between.
"""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, TypeVar

from paceline import checks
from paceline.config import EngineArgs, ModelConfig
from paceline.config.media import processor_settings
from paceline.exceptions import (
    ConfigError,
    ModelLoadError,
    PromptTooLongError,
    ValidationError,
    install_command,
)
from paceline.media.errors import MediaError
from paceline.media.layout import Layout, Timing
from paceline.media.placing import place
from paceline.media.processors import PROCESSORS
from paceline.media.processors.base import Processor
from paceline.media.sources import Fetcher, describe
from paceline.messages import EngineInfo, Media
from paceline.requests.pixels import Opened, PixelDecoder, PlacedItem, naming
from paceline.requests.prompts import ChatOptions, Prompt, PromptReader
from paceline.text.parts import MARK, Item, Marker, mark, take_media

logger = logging.getLogger(__name__)

T = TypeVar("T")
_KWARGS = "mm_processor_kwargs"
_SCOPES = {"image": "images_kwargs", "video": "videos_kwargs"}  # keys for one kind's settings
_EXTRAS = {"image": ("images", ["PIL"]), "video": ("video", ["PIL", "av"])}
_MAX_COUNTED_TOKENS = 2**20  # placeholders in a prompt that need not fit the context
_MAX_THREADS = 8


@dataclass
class PlacedMedia:
    """A prompt's items, with their places in `token_ids`. Decoding turns `items` into `media`."""

    token_ids: list[int]
    items: list[PlacedItem]
    media: tuple[Media, ...] = ()

    @property
    def num_bytes(self) -> int:
        """Of the pixels that are yet to be decoded."""
        return sum(item.num_bytes for item in self.items)


class MediaReader:
    def __init__(
        self, args: EngineArgs, config: ModelConfig, info: EngineInfo, prompts: PromptReader
    ) -> None:
        self._args = args
        self._info = info
        self._prompts = prompts
        self._family = PROCESSORS.get(config.model_type, {})
        self._processors: dict[str, Processor] = {}
        self._stored: dict[str, dict[str, Any]] = {}  # the checkpoint's settings
        self._refusals = {kind: self._load(kind, config) for kind in _SCOPES}
        self._markers = {k: Marker(one.marker, one.around) for k, one in self._processors.items()}
        self._decoder = PixelDecoder(args.mm_processor_cache_gb)
        # Not the loop's own threads, which long decodes would keep from tokenizing.
        self._threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "media")
        if self._processors:
            with checks.of_options():
                self._settings(None)
            folder = args.allowed_local_media_path
            if folder is not None and not os.path.isdir(os.path.expanduser(folder)):
                raise ConfigError(f"allowed_local_media_path {folder!r} is not a folder.")

    def refusal(self, kind: str) -> str | None:
        """Why items of that kind are not read, as a clause."""
        return self._refusals[kind]

    def fetcher(self, reserve: Callable[[], Awaitable[None]] | None = None) -> Fetcher:
        args = self._args
        return Fetcher(args.allowed_media_domains, args.allowed_local_media_path, reserve)

    def render_chat(self, messages: Any, options: ChatOptions) -> dict[str, Any]:
        """A prompt for `PromptReader.read`. Its text has marks, so it is not for a caller."""
        messages, items = take_media(messages, self.refusal)
        text, items = self._prompts.render_marked(messages, options, items, self._markers)
        data: dict[str, list[Any]] = {}
        for kind, source in items:
            data.setdefault(kind, []).append(source)
        return {"prompt": text, "multi_modal_data": data, _KWARGS: options.mm_processor_kwargs}

    async def place(
        self, prompt: Prompt, add_special_tokens: bool, must_fit: bool, fetcher: Fetcher
    ) -> PlacedMedia:
        """Gives the prompt its ids, and its text without marks."""
        gaps, items = await asyncio.to_thread(self._split, prompt)
        missing = await fetcher.missing(item.source for _, item in items)
        names = {url: name for name, (_, url) in items if isinstance(url, str) and url in missing}

        async def fetch(url: str) -> None:
            with naming(names[url]):
                await fetcher.fetch(url)

        await _map_concurrently(fetch, list(names))
        return await self._in_thread(
            self._place, prompt, gaps, items, add_special_tokens, must_fit, fetcher
        )

    async def decode(self, placed: PlacedMedia, cache_salt: str | None) -> None:
        """Turn `placed.items` into `placed.media`. A second call does nothing."""
        self._check_length(len(placed.token_ids), self._info.max_model_len)
        if not placed.items:
            return
        decoded = await _map_concurrently(
            lambda item: self._in_thread(self._decoder.decode, item, cache_salt), placed.items
        )
        placed.media, placed.items = tuple(one for some in decoded for one in some), []

    async def load(self, prompt: Prompt, add_special_tokens: bool) -> None:
        """Place the prompt's media, unless `render_chat` has done so, and decode them."""
        placed = prompt.multi_modal_data
        if not isinstance(placed, PlacedMedia):
            placed = await self.place(prompt, add_special_tokens, True, self.fetcher())
        elif (prompt.token_ids or [])[: len(placed.token_ids)] != placed.token_ids:
            raise ValidationError(
                "The ids from render_chat have been changed, so its media no longer fit them. "
                "Only add to their end.",
                parameter="prompt",
            )
        await self.decode(placed, prompt.cache_salt)
        prompt.media = placed.media

    @contextmanager
    def loading(
        self, prompts: Sequence[Prompt], add_special_tokens: bool
    ) -> Iterator[Callable[[int], None]]:
        """`load` for a batch, from any thread. Gives a function that waits for one prompt."""

        def load(prompt: Prompt) -> None:
            asyncio.run(self.load(prompt, add_special_tokens))

        indices = [index for index, one in enumerate(prompts) if one.multi_modal_data is not None]
        if not indices:
            yield lambda _: None
            return
        threads = ThreadPoolExecutor(_MAX_THREADS)  # the caller's own may be running a loop
        try:
            started = {index: threads.submit(load, prompts[index]) for index in indices}
            yield lambda index: started[index].result() if index in started else None
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _load(self, kind: str, config: ModelConfig) -> str | None:
        """Makes that kind's processor, or returns why there is none."""
        args, limits, family = self._args, self._info.media, self._family
        if kind not in family:
            return f"paceline reads only text{' and images' if family else ''} with this model"
        if not args.media_limit(kind):
            option = "language_model_only" if args.language_model_only else "limit_mm_per_prompt"
            return f"the option {option} allows none"
        if limits is None or kind not in limits.kinds:
            why = self._info.why_no_media.rstrip(".")
            return "this engine has no encoder for it" + (f" ({why})" if why else "")
        extra, modules = _EXTRAS[kind]
        if not all(map(find_spec, modules)):
            return f"decoding it needs {install_command(extra)}"
        try:
            processor = family[kind](config, self._prompts.tokenizer_for(f"Each {kind}"), limits)
            self._stored[kind] = processor_settings(config.files, kind)
            processor.read_settings(self._stored[kind])
        except (ModelLoadError, ValidationError) as error:  # the model still serves text
            logger.warning("Requests with a part of type %s will be refused. %s", kind, error)
            return "the model's processor could not be loaded, as the log says"
        self._processors[kind] = processor
        return None

    def _settings(self, given: Any) -> dict[str, Any]:
        """Each kind's settings: those given override the engine's, and those the checkpoint's."""
        layers = [self._args.mm_processor_kwargs or {}, {} if given is None else given]
        keys = {k: one.Settings.__struct_fields__ for k, one in self._family.items()}
        for layer in layers:
            _check_keys(_KWARGS, layer, [*_SCOPES.values(), *sum(keys.values(), ())])
            for kind in keys:
                _check_keys(f"{_KWARGS}.{_SCOPES[kind]}", layer.get(_SCOPES[kind], {}), keys[kind])
        return {
            kind: processor.read_settings(
                self._stored[kind],
                *(part for layer in layers for part in (layer, layer.get(_SCOPES[kind], {}))),
            )
            for kind, processor in self._processors.items()
        }

    def _sources(self, data: Any) -> dict[str, list[Any]]:
        name, sources = "multi_modal_data", {}
        _check_keys(name, data, _SCOPES)
        for kind, given in data.items():
            if not (listed := _as_list(kind, given)):
                continue
            if reason := self.refusal(kind):
                raise ValidationError(f"{name} has {kind!r}, but {reason}.", parameter=name)
            if len(listed) > (limit := self._args.media_limit(kind)):
                raise PromptTooLongError(
                    f"The prompt has {len(listed)} of type {kind}, and limit_mm_per_prompt allows "
                    f"{limit}. Send fewer.",
                    parameter="prompt",
                )
            sources[kind] = listed
        return sources

    def _split(self, prompt: Prompt) -> tuple[list[Any], list[tuple[str, Item]]]:
        """The text or the ids around the prompt's markers, and the item for each, with its name."""
        sources = self._sources(prompt.multi_modal_data)
        tokens = {kind: self._markers[kind].token for kind in sources}
        gaps: list[Any]
        if (ids := prompt.token_ids) is None:
            text = prompt.text or ""
            for kind, token in tokens.items() if MARK.search(text) is None else ():
                text = text.replace(token, mark(kind))
            pieces = MARK.split(text)
            gaps, kinds = pieces[::2], pieces[1::2]
        else:
            by_id = {self._encode_token(token)[0]: kind for kind, token in tokens.items()}
            places = [place for place, token_id in enumerate(ids) if token_id in by_id]
            gaps = [ids[a + 1 : b] for a, b in zip([-1, *places], [*places, len(ids)], strict=True)]
            kinds = [by_id[ids[place]] for place in places]
        counts = Counter(kinds)
        for kind in dict.fromkeys([*sources, *counts]):
            if counts[kind] != len(sources.get(kind, ())):
                raise ValidationError(
                    f"multi_modal_data has {len(sources.get(kind, ()))} of type {kind}, but the "
                    f"prompt has {tokens.get(kind)} {counts[kind]} times. Write it once for each.",
                    parameter="prompt",
                )
        upcoming, items = {kind: enumerate(own, 1) for kind, own in sources.items()}, []
        for kind in kinds:
            number, source = next(upcoming[kind])
            items.append((f"{kind.title()} {number} ({describe(source)})", Item(kind, source)))
        return gaps, items

    def _place(
        self,
        prompt: Prompt,
        gaps: list[Any],
        items: list[tuple[str, Item]],
        add_special_tokens: bool,
        must_fit: bool,
        fetcher: Fetcher,
    ) -> PlacedMedia:
        settings, context = self._settings(prompt.mm_processor_kwargs), self._info.max_model_len
        limit = context if must_fit else max(context, _MAX_COUNTED_TOKENS)
        opened, laid_out, num_rows = [], list[tuple[Processor, Layout]](), 0
        num_pixels = Counter[int]()  # by the limit that they count toward
        for name, (kind, source) in items:
            with naming(name):
                one, timing = _open(kind, source, fetcher)
                num_pixels[most := one.max_prompt_pixels] += one.num_pixels
                if num_pixels[most] > most:
                    raise MediaError(f"takes the prompt past the limit of {most:,} pixels.")
                layout = self._processors[kind].lay_out(one.size, timing, settings[kind])
                self._check_length(num_rows := num_rows + sum(layout.runs), limit, "at least ")
                opened.append(one)
                laid_out.append((self._processors[kind], layout))

        def encode_prompt(text: str) -> list[int]:
            if must_fit:
                self._prompts.refuse_overlong(text)
            return self._prompts.encode([text], add_special_tokens)[0]

        ids, spans = place(gaps, laid_out, self._encode_token, encode_prompt)
        self._check_length(len(ids), limit)
        placed = [
            PlacedItem(item.kind, name, one, layout, own)
            for (name, item), one, (_, layout), own in zip(
                items, opened, laid_out, spans, strict=True
            )
        ]
        for one_placed in placed:
            self._check_encodable(one_placed)
        prompt.token_ids = self._prompts.check_ids("prompt", ids)
        prompt.text = prompt.text and MARK.sub(lambda m: self._markers[m[1]].token, prompt.text)
        return PlacedMedia(ids, placed)

    def _check_length(self, num_tokens: int, limit: int, at_least: str = "") -> None:
        if num_tokens > limit:
            raise PromptTooLongError(
                f"The model's maximum context length is {self._info.max_model_len} tokens, but "
                f"with its media the prompt has {at_least}{num_tokens}. Send fewer or smaller "
                f"items, lower their size with {_KWARGS}, or raise max_model_len.",
                parameter="prompt",
            )

    def _check_encodable(self, item: PlacedItem) -> None:
        limits = self._info.media
        assert limits is not None
        for count, limit, unit in (
            (item.layout.frame_rows, limits.max_frame_rows, "an image or a frame"),
            (max(length for _, length in item.spans), limits.max_length, "one item"),
        ):
            if count > limit:
                raise ValidationError(
                    f"{item.name} takes {count} tokens, and this engine takes {limit} for {unit}. "
                    f"Lower its size with {_KWARGS}, or raise max_num_batched_tokens.",
                    parameter="prompt",
                )

    def _encode_token(self, text: str) -> list[int]:
        return self._prompts.encode([text], add_special_tokens=False)[0]

    def _in_thread(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, function, *args)


async def _map_concurrently(work: Callable[[Any], Awaitable[T]], inputs: Sequence[Any]) -> list[T]:
    """A few at a time, so that other requests get turns. The first failure ends the rest."""
    turns = asyncio.Semaphore(_MAX_THREADS)

    async def run(one: Any) -> T:
        async with turns:
            return await work(one)

    tasks = [asyncio.create_task(run(one)) for one in inputs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _check_keys(name: str, value: Any, known: Iterable[str]) -> None:
    parameter = name.partition(".")[0]
    if not isinstance(value, Mapping):
        raise checks.wrong(parameter, "a dict", value, name)
    known = list(dict.fromkeys(known))
    for key in value:
        if key not in known:
            raise checks.wrong(parameter, f"one of {', '.join(known)}", key, f"Each key of {name}")


def _as_list(kind: str, given: Any) -> list[Any]:
    """One item or several. A list of images is one video, as is a pair of frames and metadata."""
    if given is None:
        return []
    if not isinstance(given, list | tuple):
        is_stack = getattr(given, "ndim", 0) == (4 if kind == "image" else 5)
        return list(given) if is_stack else [given]
    is_frame = bool(given) and (getattr(given[0], "ndim", 0) == 3 or hasattr(given[0], "getbands"))
    return [given] if kind == "video" and (is_frame or _has_metadata(given)) else list(given)


def _has_metadata(video: Any) -> bool:
    return isinstance(video, tuple) and len(video) == 2 and isinstance(video[1], Mapping)


def _open(kind: str, source: Any, fetcher: Fetcher) -> tuple[Opened, Timing]:
    """The libraries are imported here, so that a process that sees only text imports none."""
    source = fetcher.read(source) if isinstance(source, str) else source
    if kind == "image":
        from paceline.media.images import Picture

        return Picture(source), Timing(1, None)
    if isinstance(source, bytes):
        from paceline.media.video import VideoFile

        file = VideoFile(source)
        return file, file.timing
    from paceline.media.frames import Frames

    source, metadata = source if _has_metadata(source) else (source, {})
    if not (isinstance(source, list | tuple) or getattr(source, "ndim", 0) == 4):
        raise MediaError("must be a URL, a file's bytes, or a list or an array of frames.")
    frames = Frames(source, metadata)
    return frames, frames.timing
