"""Exceptions whose message is written for the user. A command prints them without a traceback."""

from importlib.util import find_spec


class TreadleError(Exception):
    exit_status = 1


class UsageError(TreadleError):
    """Bad usage, config or input. The message names the flag, file or line."""

    exit_status = 2


class RunError(TreadleError):
    """The run cannot go on."""


def describe(error: BaseException) -> str:
    """Treadle's own messages stand alone. Any other needs its type."""
    return str(error) if isinstance(error, TreadleError) else f"{type(error).__name__}: {error}"


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Fails with the install command unless `module` is installed. Imports nothing."""
    if find_spec(module) is None:
        from treadle.core.installation import install_advice

        raise UsageError(
            f"{purpose} needs {module}, which comes with Treadle's [{extra}] extra. {install_advice(extra)}"
        )
