"""The grammar libraries, by the names that `structured_outputs_config` knows them by."""

from importlib.util import find_spec

from paceline.grammar.backends.base import Backend
from paceline.grammar.backends.enforcer import Enforcer
from paceline.grammar.backends.guidance import Guidance
from paceline.grammar.backends.outlines import Outlines
from paceline.grammar.backends.xgrammar import XGrammar
from paceline.grammar.errors import GrammarError
from paceline.messages import GrammarSpec

BACKENDS: dict[str, type[Backend]] = {
    "guidance": Guidance,
    "xgrammar": XGrammar,
    "outlines": Outlines,
    "lm-format-enforcer": Enforcer,
}


def fallbacks(name: str, grammar: GrammarSpec) -> list[str]:
    """The installed backends after `name` that may take the grammar. It imports none of them."""
    names = list(BACKENDS)
    return [other for other in names[names.index(name) + 1 :] if _may_take(other, grammar)]


def _may_take(name: str, grammar: GrammarSpec) -> bool:
    try:
        BACKENDS[name].translate(grammar)
    except GrammarError:
        return False
    return find_spec(BACKENDS[name].module) is not None
