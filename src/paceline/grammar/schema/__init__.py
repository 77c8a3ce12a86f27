"""JSON schemas, checked and read into a graph of the values that a grammar is to allow.

`normal` rewrites every draft into one form. `logic` turns combinators such as anyOf into a list of
alternatives, each of which is a list of plain schemas (`Facts`) that a value must all fit.
`reading` and `objects` turn each alternative into the cases of `values`, and `leaves` gives the
regular expressions for strings and numbers.
"""

from paceline.grammar.schema.formats import FORMATS
from paceline.grammar.schema.reading import read
from paceline.grammar.schema.values import Reading

__all__ = ["FORMATS", "Reading", "read"]
