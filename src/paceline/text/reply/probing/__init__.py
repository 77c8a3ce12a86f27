"""Learning a model's format from replies that its own templates write.

An `Author` has a template write sample replies out of made-up words. Whatever else a sample holds
is markup. From that, `styles` finds the markers of reasoning, and `layouts` guesses how calls are
written. `markups` keeps a guess only if the parser then reads the samples back correctly. Where a
template writes no samples, `signs` looks for known markers in its source. `checkpoint` runs them.
"""
