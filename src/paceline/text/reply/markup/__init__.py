"""Tool-call formats. `layout` describes one as data, which the other modules read and constrain."""
