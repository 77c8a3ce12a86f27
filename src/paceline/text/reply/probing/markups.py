"""Choosing a model's format for calls: a derived one, if it reads the model's samples back."""

import json
from dataclasses import replace
from itertools import product

from paceline.text.reply.markup.catalog import FORMATS, MISTRAL_ARRAY
from paceline.text.reply.markup.layout import CallObject, Layout, Markup, Maybe, Part, Slot
from paceline.text.reply.markup.reading import MarkupSyntax
from paceline.text.reply.parser import ReplyParser
from paceline.text.reply.probing.atoms import squeezed
from paceline.text.reply.probing.authors import KEYS, NAMES, NUMBER, OTHERS, TEXTS, TOOLS, Call
from paceline.text.reply.probing.layouts import Samples, derive_layout
from paceline.text.reply.reasoning import ReasoningState
from paceline.text.reply.tools import read_tool_use

DERIVED = "derived"  # as the name of a format that the catalog lacks
_USE = read_tool_use(TOOLS, "auto", parallel=True)
# It shows a template that escapes text in a way that no reader undoes.
_AWKWARD = "a <b> & \u00e9\n\nc"


def find_markup(samples: Samples, other: Samples | None = None) -> tuple[str, Markup] | None:
    """The format of `samples`, with its name. It must also parse those of `other`, if given."""
    layout = derive_layout(samples) if samples.author.writes_calls else None
    if layout is None:
        return None
    probes = _probes(samples, layout) + (_probes(other, layout) if other else [])
    layouts = [layout]
    if not layout.lead and layout.between:  # after content, its calls begin as later ones do
        layouts.append(replace(layout, opener=layout.between, is_stray=True))
    derived = Markup(tuple(layouts), samples.author.ids)  # type: ignore[arg-type]
    known = _known(layout, samples.author.is_exact)
    if layout.between is None and any(len(calls) > 1 for calls, _ in probes):
        known = [(name, markup) for name, markup in known if markup.layouts[0].between is None]
    for name, markup in (*known, (DERIVED, derived)):
        if all(_read(markup, samples, text) == calls for calls, text in probes):
            return name, markup if derived.ids == "long" else replace(markup, ids=derived.ids)
    return None


def fits_loosely(samples: Samples, names: list[str]) -> tuple[str, Markup] | None:
    """For a template that loses its values' types, by quoting all of them or none.

    Such a template cannot show a format, but it can bear out one of these or a known one.
    """
    layout = derive_layout(samples)
    named = [(name, FORMATS[name]) for name in names]
    for name, markup in (*(_known(layout, is_exact=True) if layout else ()), *named):
        calls: list[Call] = [(NAMES[0], given) for given in ({}, TEXTS, {"pq_c": NUMBER})]
        bare, *some = (_read(markup, samples, samples.write(call)) == [call] for call in calls)
        if bare and any(some):
            return name, markup
    return None


def _probes(samples: Samples, layout: Layout) -> list[tuple[list[Call], str]]:
    first, second = NAMES
    quote = '"' if layout.parameters and layout.parameters.is_bare else ""
    awkward = {KEYS[0]: _AWKWARD + quote, KEYS[1]: "12"}
    singles: list[Call] = [(first, TEXTS | OTHERS), (first, awkward), (second, {})]
    probes = [([call], samples.write(call)) for call in singles]
    both: list[Call] = [(first, TEXTS), (second, TEXTS)]
    text = samples.write(*both)
    return probes + [(both, text)] * (first in text and second in text)


def _read(markup: Markup, samples: Samples, text: str) -> list[Call] | None:
    """None unless the text is whole calls and nothing else."""
    framing, syntax = samples.style.framing, MarkupSyntax(markup)
    reply = ReplyParser(None, ReasoningState.CLOSED, framing, syntax, _USE, str).parse(text)
    try:
        calls = [(call.name, json.loads(call.arguments)) for call in reply.calls]
    except ValueError:
        return None
    return None if reply.content else calls


def _known(derived: Layout, is_exact: bool) -> list[tuple[str, Markup]]:
    """The catalog's formats that have this layout. They also parse its common misspellings."""
    found = []
    for name, markup in (*FORMATS.items(), ("mistral", MISTRAL_ARRAY)):
        own = [layout for layout in markup.layouts if not layout.is_stray]
        if is_exact and any(_covers(layout, derived) for layout in own):
            layouts = tuple(_fitted(layout, derived) for layout in markup.layouts)
            found.append((name, replace(markup, layouts=layouts)))
        elif not is_exact and derived.opener and own[0].opener.startswith(derived.opener):
            found.append((name, markup))
    return found


def _fitted(known: Layout, derived: Layout) -> Layout:
    dialect = derived.dialect if derived.dialect.is_python else known.dialect
    return replace(known, dialect=dialect, stop=known.stop or derived.stop)


def _covers(known: Layout, derived: Layout) -> bool:
    """Whether a constraint for the one allows the other."""
    if derived.between is not None and known.between is None and not known.stop:
        return False
    if derived.may_omit_end and not known.may_omit_end:
        return False
    return _shapes(known) >= _shapes(derived) and _keys(known) >= _keys(derived)


def _shapes(layout: Layout) -> set[tuple[object, ...]]:
    """Each way to write one call, whatever the whitespace and however the text is divided."""

    def ways(part: Part) -> list[str]:
        match part:
            case Maybe(text, slot):
                return ["", text + (slot.value if slot else "")]
            case CallObject(name, arguments):
                return [f"{{{name},{arguments}}}"]
        return [part.value if isinstance(part, Slot) else part]

    parameters: tuple[object, ...] = layout.dialect[:2]
    if form := layout.parameters:
        texts = (form.before, form.between, form.after, form.separator, str(sorted(form.labels)))
        parameters += (*map(squeezed, texts), form.is_bare, form.padding, form.item)
    calls = ("".join(parts) for parts in product(*map(ways, layout.call)))
    return {(squeezed(layout.opener + layout.begin + c + layout.end), *parameters) for c in calls}


def _keys(layout: Layout) -> set[str]:
    return {key for part in layout.call if isinstance(part, CallObject) for key in part.others}
