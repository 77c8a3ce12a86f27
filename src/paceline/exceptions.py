"""The errors that paceline raises on purpose. Each message names the cause and the cure."""


class PacelineError(Exception):
    """Base class. The command line prints these without a traceback."""


class ConfigError(PacelineError, ValueError):
    """An engine option is wrong, or cannot be met on this machine."""


class ModelLoadError(PacelineError, ValueError):
    """The model is missing, damaged or of an unsupported kind."""


class ModelChangedError(ModelLoadError):
    """After a restart or a sleep, the model would not be the one that was running."""


class UnknownFileError(ModelLoadError):
    """The cache cannot tell whether a hub model has a file, and the hub is out of reach."""


class ValidationError(PacelineError, ValueError):
    """A request was refused at admission. `parameter` names the field at fault."""

    def __init__(self, message: str, *, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class PromptTooLongError(ValidationError):
    """A shorter prompt would be taken."""


class EngineDeadError(PacelineError, RuntimeError):
    """The engine has stopped, through a shutdown or a failure."""


class EngineAsleepError(PacelineError, RuntimeError):
    """The engine takes no requests between `sleep` and `wake_up`."""


class EnginePausedError(PacelineError, RuntimeError):
    """After `pause_generation` in the mode abort or wait, the engine takes no requests."""


class WeightsMissingError(PacelineError, RuntimeError):
    """The engine lacks its current weights, and serves nothing until an update brings them."""


class WeightUpdateError(PacelineError, RuntimeError):
    """An update was cut short, or a call came out of order. Nothing of it has been served."""


VLLMValidationError = ValidationError


def install_command(extra: str) -> str:
    """For a message. It never names the package, since PyPI's `paceline` would not be this one."""
    return f"`pip install '.[{extra}]'` in a clone of paceline"
