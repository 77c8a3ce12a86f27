"""An example of a paceline plugin. pyproject.toml has its two entry points."""
