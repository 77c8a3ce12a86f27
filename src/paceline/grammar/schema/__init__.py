"""JSON schemas, checked and read into a graph of the values that a grammar is to allow."""

from paceline.grammar.schema.formats import FORMATS
from paceline.grammar.schema.reading import read
from paceline.grammar.schema.values import Reading

__all__ = ["FORMATS", "Reading", "read"]
