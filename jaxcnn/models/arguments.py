"""Validation of a model's or layer's fields, at construction."""

from collections.abc import Collection
from typing import Any

from jaxcnn.errors import InputError


def require_field(config: object, name: str, is_valid: bool, expected: str) -> None:
    if not is_valid:
        field, value = f"{type(config).__name__}.{name}", getattr(config, name)
        raise InputError(f"`{field}` must be {expected}; got {value!r}.")


def require_positive(config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        require_field(config, name, isinstance(value, int) and value > 0, "a positive integer")


def require_choices(config: object, **choices: Collection[object]) -> None:
    for name, values in choices.items():
        require_field(config, name, getattr(config, name) in values, " or ".join(map(repr, values)))


def require_dropout_rate(config: Any) -> None:
    require_field(config, "dropout", 0 <= config.dropout < 1, "at least 0 and below 1")
