"""Field metadata for the configuration dataclasses: `name: Annotated[type, Setting(...)] = default`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from jaxcnn.errors import InputError


class Rule(NamedTuple):
    """A constraint on a setting: `predicate` accepts the valid values, and `expected` describes them."""

    predicate: Callable[[Any], Any]
    expected: str


COUNT = Rule(lambda n: hasattr(n, "__index__") and n > 0, "a positive integer")
POSITIVE = Rule(lambda x: 0 < x < math.inf, "a positive number")
NON_NEGATIVE = Rule(lambda x: 0 <= x < math.inf, "a non-negative number")
FRACTION = Rule(lambda x: 0 <= x <= 1, "from 0 to 1")
BELOW_ONE = Rule(lambda x: 0 <= x < 1, "at least 0 and below 1")


@dataclasses.dataclass(frozen=True)
class Setting:
    """A field's help text and constraint. `get_settings` sets `kind` and `is_optional` from its type."""

    description: str
    rule: Rule | None = None
    is_flag: bool = True
    kind: Any = None
    is_optional: bool = False

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    def validate_value(self, name: str, value: Any) -> None:
        rule = self.rule
        if self.choices:
            rule = Rule(self.choices.__contains__, f"one of {', '.join(self.choices)}")
        elif self.kind is bool:
            rule = Rule((True, False).__contains__, "True or False")
        try:
            is_valid = rule is None or (self.is_optional if value is None else rule.predicate(value))
        except (TypeError, ValueError):  # such as a string compared with a number
            is_valid = False
        if rule and not is_valid:
            raise InputError(f"`{name}` must be {rule.expected}, not {value!r}.")


@functools.cache
def get_settings(config: type) -> dict[str, Setting]:
    """Return the settings of the dataclass `config` by name. A union's first type is the flag's type."""
    settings = {}
    for field in dataclasses.fields(config):
        kind, setting = get_args(field.type)
        kinds = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
        settings[field.name] = dataclasses.replace(setting, kind=kinds[0], is_optional=NoneType in kinds)
    return settings


def validate_settings(config: type, values: Mapping[str, Any]) -> None:
    """Raise InputError for the first of `values` that is invalid for its field of the dataclass `config`."""
    for name, value in values.items():
        get_settings(config)[name].validate_value(name, value)
