"""A schema's string with no quotes and no escapes, as some formats of tool calls write one."""

from dataclasses import replace

from paceline.grammar.errors import GrammarError, Unsupported
from paceline.grammar.regular.expressions import ANY_TEXT, one_of, repeat, sequence, text
from paceline.grammar.regular.strings import Strings
from paceline.grammar.regular.writing import as_gbnf, as_regex
from paceline.grammar.schema import Reading, leaves, read
from paceline.grammar.schema.values import Text
from paceline.grammar.tags import BareText


def as_lark(node: BareText) -> str:
    """The body of a terminal. The lexer intersects and negates as it goes."""
    strings = _strings(node)
    parts = [f"/{as_regex(kept)}/" for kept in (*strings.kept, strings.counted())]
    return " & ".join([*parts, *(f"~/{as_regex(dropped)}/" for dropped in strings.dropped)])


def as_grammar(node: BareText) -> str:
    """GBNF, in which a count beside other rules takes a state for each character."""
    strings = _strings(node)
    if strings.most is not None and not strings.kept and len(strings.dropped) == 1:
        whole = repeat(~one_of(node.excluded[0]), strings.least, strings.most)
    elif node.is_lenient and strings.most is None:
        whole = replace(strings, kept=[*strings.kept, strings.counted()]).joined()
    else:
        whole = strings.narrowed()
    return f"root ::= {as_gbnf(whole)}\n"


def _strings(node: BareText) -> Strings:
    reading = Reading(node.is_lenient)
    try:
        match read(node.schema, reading).cases:
            case [Text() as leaf] if found := leaves.strings(leaf, reading):
                pass
            case _:
                raise Unsupported("No bare text fits its JSON schema. Make it that of a string.")
    except GrammarError:
        if not node.is_lenient:
            raise
        found = Strings()
    return replace(
        found, dropped=[*found.dropped, sequence(ANY_TEXT, text(node.excluded), ANY_TEXT)]
    )
