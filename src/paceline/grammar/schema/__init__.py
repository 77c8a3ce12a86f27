"""JSON schemas, checked and rewritten into the part of the standard that a backend enforces."""

from paceline.grammar.schema.keywords import BASIC_KEYWORDS, BOUNDS, FORMATS, Rules
from paceline.grammar.schema.rewrite import prepare

__all__ = ["BASIC_KEYWORDS", "BOUNDS", "FORMATS", "Rules", "prepare"]
