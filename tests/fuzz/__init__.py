"""Fuzzing harnesses for the parsers. `python -m tests.fuzz` says how to run one with atheris.

A harness is a module with `check(choices)`. It builds an input from the choices, asserts what must
hold for any input, and returns a word for how far the input got.
"""

HARNESSES = (
    *("tool_calls", "reasoning", "stop_strings", "schemas", "grammars", "forced_calls"),
    "templates",
)
