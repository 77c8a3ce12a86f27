"""Why a grammar was not compiled. Each message is a whole sentence for the request's author."""


class GrammarError(Exception):
    """The grammar is malformed, or cannot be met. No other backend would take it."""


class Unsupported(GrammarError):
    """One backend cannot enforce the grammar. Another may."""
