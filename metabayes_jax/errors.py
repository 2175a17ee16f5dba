"""What the library raises and warns with, and the wording they share."""

import difflib
import inspect
import math
import numbers
import warnings
from collections.abc import Iterable
from pathlib import Path


class DataError(ValueError):
    """A `ValueError` for unusable data or files. The message names the column, row or task.

    Examples:
        >>> prior.adapt(first.drop(columns="Days"))
        Traceback (most recent call last):
        metabayes_jax.errors.DataError: ...'Days'...
    """


class NoRowsError(DataError):
    """No row can be used. That is no error in one batch of a larger table."""


class ModelError(ValueError):
    """A `ValueError` for an unusable model or method. The message names the site or option.

    Examples:
        >>> mb.Grid(rule="best")
        Traceback (most recent call last):
        metabayes_jax.errors.ModelError: ...rule...
    """


class MetaBayesWarning(UserWarning):
    """A result was produced, with a reservation that the message explains.

    Examples:
        >>> with warnings.catch_warnings(action="error", category=mb.MetaBayesWarning):
        ...     posterior.predict(later.assign(Subject=1))
        Traceback (most recent call last):
        metabayes_jax.errors.MetaBayesWarning: The posterior has no rows for 1 task...
    """


def warn(message: str) -> None:
    """Warn at the line of the user's code that called into the library."""
    package, frame, level = str(Path(__file__).parent), inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, MetaBayesWarning, stacklevel=level)


def listing(items: Iterable[object], most: int = 5) -> str:
    """Quote the first few items and count the rest."""
    values = list(items)
    shown = ", ".join(repr(v.item() if hasattr(v, "item") else v) for v in values[:most])
    return shown + (f" and {len(values) - most:,} more" if len(values) > most else "")


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def suggestion(name: object, choices: Iterable[object]) -> str:
    """A sentence that offers the closest choice, or else lists them."""
    by_key = {str(choice).casefold().strip(): choice for choice in choices}
    close = difflib.get_close_matches(str(name).casefold().strip(), by_key, n=1)
    if close:
        return f"Did you mean {by_key[close[0]]!r}?"
    return f"Choose from {listing(by_key.values(), 20)}."


def require_choice(option: str, value: object, choices: Iterable[object]) -> None:
    if value not in (choices := list(choices)):
        raise ModelError(f"Unknown {option} {value!r}. {suggestion(value, choices)}")


def require_count(option: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ModelError(f"{option} must be a whole number of at least {least}, not {value!r}.")


def require_level(level: object) -> None:
    require_probability("level", level)


def require_probability(option: str, value: object) -> None:
    if not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
        raise ModelError(f"{option} must lie between 0 and 1, such as 0.9, not {value!r}.")


def require_finite(option: str, value: object, wanted: str = "a number") -> None:
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        scalar = isinstance(value, str | numbers.Real)
        shown = repr(value) if scalar else f"a {type(value).__name__}"
        raise ModelError(f"{option} must be {wanted}, not {shown}.")


def require_positive(option: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ModelError(f"{option} must be a positive number, not {value!r}.")
