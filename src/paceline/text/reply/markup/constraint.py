"""A format's layouts as structural tags. `values` writes the arguments."""

from collections.abc import Iterator

from paceline.text.reply import tags
from paceline.text.reply.markup import plain
from paceline.text.reply.markup.layout import (
    TAG,
    CallObject,
    Layout,
    Markup,
    Maybe,
    Part,
    Slot,
)
from paceline.text.reply.markup.values import Speller, loose
from paceline.text.reply.schemas import Copier, Schema, Unenforceable
from paceline.text.reply.tags import GAP, SPACE, Format
from paceline.text.reply.tools import Tool, ToolUse, is_name

ANY_ARGUMENTS = {"type": "object"}
# Arguments that come before the name are matched against every tool's schema at once.
_MAX_TOOLS_NAMED_LAST = 32
_ID = tags.regex(r"[A-Za-z0-9_-]{1,64}")
_ONE_SPACE = tags.regex(r"[ \t\r\n]")
_OTHER_VALUE = r'("[A-Za-z0-9_.:-]{0,64}"|0|[1-9][0-9]{0,8})'


class ToolRefused(Exception):
    """A tool's schema cannot be held. The arguments are its name and the cause."""


class CallGrammar:
    """`turn` may stand before each opener, to begin a message. `narrows` is as in `Speller`."""

    def __init__(
        self, markup: Markup, use: ToolUse, tools: list[Tool], turn: str, narrows: bool
    ) -> None:
        self._narrows = narrows
        self._layouts, self._use, self._tools, self._turn = markup.layouts, use, tools, turn
        self._spelled: dict[object, dict[str, Format]] = {}

    def forced(self) -> Format:
        """A reply that is calls and nothing else."""
        own = [layout for layout in self._layouts if not layout.is_stray]
        turn = tags.optional(tags.sequence(self._turn, GAP)) if self._turn else ""
        ways = [tags.sequence(layout.opener, self._after_opener(layout)) for layout in own]
        # Where each call is a message, the token that ends one stands between calls too.
        stop = tags.optional(own[0].stop) if own[0].stop and self._turn else ""
        needs_stop = own[0].parameters and own[0].call[-1] is Slot.ARGUMENTS and not own[0].end
        between, stop = (own[0].stop, "") if needs_stop else ("", stop)
        one = tags.sequence(GAP, turn, tags.either(*ways), stop)
        repeats = self._use.parallel and own[0].between is None
        return tags.sequence(tags.separated(one, between) if repeats else one, _stop(own[0]))

    def free(self) -> Format:
        """Any reply whose calls, if it has some, are well formed."""
        first, parallel = self._layouts[0], self._use.parallel
        if not first.is_marked and first.between is not None and self._heads(first):
            return self._unmarked_list(first)
        # After a list, free text could pass for its next call.
        repeats = parallel and (first.between is None or not first.is_marked)
        triggered: dict[str, Format] = {}
        for layout in self._layouts:
            last = "" if repeats else _stop(layout)
            for trigger, rest in self._triggers(layout):
                if not any(map(trigger.startswith, triggered)):
                    triggered[trigger] = tags.tag(trigger, tags.sequence(rest, last), "")
        if not triggered:
            return tags.ANY_TEXT
        return tags.triggered(list(triggered), list(triggered.values()), repeats)

    def calls_or(self, answer: Schema, opener: str) -> Format:
        """Calls, or JSON of the schema, before which the model may write `opener`."""
        keys = self._layouts[0].call[0]
        if self._layouts[0].opener or not isinstance(keys, CallObject):
            lead = [
                tags.optional(tags.sequence(text, GAP)) for text in (self._turn, opener) if text
            ]
            return tags.either(self.forced(), tags.sequence(GAP, *lead, tags.json_value(answer)))
        # One call at most. Both begin alike, and a backend's lexer would follow only the call.
        definitions: Schema = {}
        copier = Copier()

        def copied(schema: Schema) -> Schema:
            return copier.copy(schema, schema, definitions)

        calls = [plain.call_schema(tool.name, copied(tool.schema), keys) for tool in self._tools]
        either = tags.json_value({"anyOf": [*calls, copied(answer)], "$defs": definitions})
        return tags.sequence(GAP, either)

    def _triggers(self, layout: Layout) -> Iterator[tuple[str, Format]]:
        """Text that shows that a call has begun, and what must follow it."""
        if layout.is_marked:
            yield layout.opener, self._after_opener(layout)
        elif isinstance(keys := layout.call[0], CallObject):
            # Free text may follow a parallel call. A single one must be able to close its list.
            end = [] if self._use.parallel else [tags.optional(loose(f" {layout.end}"))]
            for name, arguments in self._arguments(layout).items():
                yield keys.head(name), tags.sequence(GAP, arguments, _object_end(keys), *end)
        else:
            for name, (head, rest) in self._heads(layout).items():
                yield head, tags.sequence(self._flow(rest, layout, name), _end(layout))

    def _heads(self, layout: Layout) -> dict[str, tuple[str, tuple[Part, ...]]]:
        return {tool.name: head for tool in self._tools if (head := layout.head(tool.name))}

    def _unmarked_list(self, layout: Layout) -> Format:
        """Putting the later calls inside each first call's tag would square the grammar's size."""
        heads = self._heads(layout)
        first = [
            tags.sequence(head, self._flow(rest, layout, n)) for n, (head, rest) in heads.items()
        ]
        later = tags.sequence(loose(f" {layout.between} "), self._call(layout))
        more = [tags.repeated(later)] if self._use.parallel else []
        text = tags.text_without([head for head, _ in heads.values()])
        calls = tags.sequence(text, tags.either(*first), *more, _end(layout), _stop(layout))
        return tags.either(text, calls)

    def _after_opener(self, layout: Layout) -> Format:
        opened = [GAP] if layout.begin or _ends_with_tag(layout.opener) else []
        begin = loose(f"{layout.begin} ") if layout.begin else ""
        if layout.between is None or not self._use.parallel:
            return tags.sequence(*opened, begin, self._call(layout), _end(layout))
        calls = tags.separated(tags.sequence(GAP, self._call(layout), GAP), layout.between.strip())
        return tags.sequence(*opened, begin, calls, _end(layout))

    def _call(self, layout: Layout) -> Format:
        """What comes before the name is written once for all tools."""
        parts = layout.call
        at = next(i for i, p in enumerate(parts) if p is Slot.NAME or isinstance(p, CallObject))
        shared = self._flow(parts[:at], layout, "", parts[at])
        if isinstance(keys := parts[at], CallObject):
            named = self._object(keys, layout, self._arguments(layout))
            rest = parts[at + 1 :]
            return tags.sequence(shared, named, GAP if rest else "", self._flow(rest, layout, ""))
        ways = (self._flow(parts[at:], layout, tool.name) for tool in self._tools)
        return tags.sequence(shared, tags.either(*ways))

    def _flow(
        self, parts: tuple[Part, ...], layout: Layout, name: str, after: Part | None = None
    ) -> Format:
        """Whitespace is free among the parts, but not inside the quotes or the word of a name."""
        flow: list[Format | str] = []
        for index, (part, following) in enumerate(zip(parts, [*parts[1:], after], strict=False)):
            match part:
                case str():
                    flow.append(loose(part))
                case Maybe(text, slot):
                    flow.append(tags.optional(tags.sequence(text, *[_ID] * bool(slot))))
                case Slot.NAME:
                    flow.append(name)
                case Slot.ID:
                    flow.append(_ID)
                case Slot.ARGUMENTS:
                    flow.append(self._arguments(layout)[name])
                case CallObject():
                    flow.append(self._object(part, layout, {name: self._arguments(layout)[name]}))
            if part in (Slot.NAME, Slot.ID) and _would_run_on(parts[index + 1 :], layout):
                flow.append(_ONE_SPACE)
            if following is not None and _may_part(part, following):
                flow.append(GAP)
        return tags.sequence(*flow)

    def _object(self, keys: CallObject, layout: Layout, arguments: dict[str, Format]) -> Format:
        def key(name: str, before: str = "") -> Format:
            others = f"({_other_key(keys)}{SPACE},{SPACE}){{0,2}}" if keys.others else ""
            return tags.regex(f'{before}{SPACE}{others}"{name}"{SPACE}:{SPACE}')

        comma = f"{SPACE},"
        named = (
            tags.sequence(f'"{name}"', key(keys.arguments, comma), value)
            for name, value in arguments.items()
        )
        orders = [tags.sequence(key(keys.name, r"\{"), tags.either(*named))]
        if len(arguments) <= _MAX_TOOLS_NAMED_LAST:
            late = [(value, [name]) for name, value in arguments.items()]
        else:
            anything = Speller(layout, Tool("", ANY_ARGUMENTS, False), Copier(), False).arguments()
            names = [tool.name for tool in self._tools if not (tool.strict or self._use.is_forced)]
            late = [(anything, names)] if names else []
        if late:
            ways = (
                tags.sequence(value, key(keys.name, comma), tags.either(*(f'"{n}"' for n in names)))
                for value, names in late
            )
            orders.append(tags.sequence(key(keys.arguments, r"\{"), tags.either(*ways)))
        return tags.sequence(tags.either(*orders), _object_end(keys))

    def _arguments(self, layout: Layout) -> dict[str, Format]:
        """By the tool's name. Layouts that spell them alike share them."""
        spelled = self._spelled.setdefault((layout.parameters, layout.dialect), {})
        if spelled:
            return spelled
        copier, is_forced = Copier(), self._use.is_forced
        for tool in self._tools:
            try:
                speller = Speller(layout, tool, copier, is_forced, self._narrows)
                spelled[tool.name] = speller.arguments()
            except Unenforceable as error:
                if tool.strict:
                    raise ToolRefused(tool.name, error) from None
                anything = Tool(tool.name, ANY_ARGUMENTS, False)
                spelled[tool.name] = Speller(layout, anything, Copier(), False).arguments()
        return spelled


def _other_key(keys: CallObject) -> str:
    return f'"({"|".join(keys.others)})"{SPACE}:{SPACE}{_OTHER_VALUE}'


def _object_end(keys: CallObject) -> Format:
    others = f"({SPACE},{SPACE}{_other_key(keys)}){{0,2}}" if keys.others else ""
    return tags.regex(rf"{others}{SPACE}\}}")


def _end(layout: Layout) -> Format:
    if not layout.end.strip():
        return tags.sequence()
    end = loose(f" {layout.end.strip()}")
    return tags.optional(end) if layout.may_omit_end else end


def _stop(layout: Layout) -> Format:
    """What may follow the last call."""
    return tags.sequence(GAP, tags.optional(layout.stop) if layout.stop else "")


def _ends_with_tag(text: str) -> bool:
    return any(found.end() == len(text) for found in TAG.finditer(text))


def _would_run_on(rest: tuple[Part, ...], layout: Layout) -> bool:
    """Whether whitespace is all that parts a word from the rest, which could continue it."""
    match rest:
        case [str(text), *_] if text.strip():
            return text[0].isspace() and is_name(text.lstrip()[0])
        case [str(), Slot.ARGUMENTS, *_]:
            return layout.parameters is not None and is_name(layout.parameters.before[:1] or "a")
        case [str(), Maybe() | Slot.NAME | Slot.ID, *_]:
            return True
    return False


def _may_part(part: Part, following: Part) -> bool:
    words = (Slot.NAME, Slot.ID)
    if part in words and isinstance(following, str):
        return TAG.match(following) is not None
    if following in words and isinstance(part, str):
        return _ends_with_tag(part)
    return True
