"""Structured output: which tokens may come next.

Grammar libraries run only in helper processes, one for each grammar (`host_main`). So one that
is slow, holds the GIL, crashes or cannot be imported touches only the requests that use it. The
engine's side (`service`) never waits longer than it chooses to.
"""
