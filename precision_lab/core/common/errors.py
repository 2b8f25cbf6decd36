"""Checks on arguments, with messages that name the bad value and the way out."""

from collections.abc import Collection
from numbers import Integral


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Unknown {what} {value!r}. Choose one of: {', '.join(choices)}.")


def require_integer(what: str, value: object, lowest: int, highest: int | None = None) -> int:
    """Returns the value as an int. Raises `ValueError` unless it is an integer within the limits."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= lowest and (highest is None or number <= highest):
            return number
    span = f"of at least {lowest}" if highest is None else f"from {lowest} to {highest}"
    raise ValueError(f"{what} must be an integer {span}, not {value!r}.")


def optional_integer(what: str, value: object, lowest: int) -> int | None:
    return None if value is None else require_integer(what, value, lowest)


def require_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value


def error_text(error: Exception) -> str:
    """Returns the error as a sentence. Its class is named only where the message cannot stand alone."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    if isinstance(error, ValueError | OSError | MemoryError) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error}"


class Unsupported(ValueError):
    """A GPU or a backend cannot do what was asked. The message gives the reason."""
