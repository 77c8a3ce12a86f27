"""The package's version, read by the build and by `paceline.__version__`."""

__version__ = "0.1.0"
