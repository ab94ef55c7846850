"""The errors that Stretto raises on purpose. Each message says what was wrong and what to do."""

CANCELLED = "request_cancelled"


class StrettoError(Exception):
    """The base of every error whose message is meant for users, without a traceback."""


class ConfigError(StrettoError, ValueError):
    """A flag or keyword argument cannot be honoured."""


class ModelError(StrettoError):
    """A model cannot be found, read or run."""


class EngineError(StrettoError):
    """The engine has stopped, or could not start."""


class StageError(StrettoError):
    """A model, a user's stage or an edge's transform failed on one request. Others go on."""


class RequestError(StrettoError, ValueError):
    """One request is refused. `param` names the field at fault and `code` the kind of fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


def refusal(name: str, rule: str, value: object) -> RequestError:
    """For a value that breaks a rule. Its `param` is the field in `field[0]` or `field.part`."""
    field = name.partition(".")[0].partition("[")[0]
    return RequestError(f"{name} must {rule}, but is {value!r:.80}.", field)


def cancelled() -> RequestError:
    """For a result whose shape has no way to say that it is only a part."""
    return RequestError("The request was cancelled.", code=CANCELLED)
