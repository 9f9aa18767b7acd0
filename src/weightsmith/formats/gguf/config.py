"""A model's settings, each checked as it is read against what a GGUF file can hold."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from weightsmith.core.errors import InputError
from weightsmith.formats.configs import ModelFiles

_MAX_COUNT, _MAX_NUMBER = 2**31 - 1, 3e38  # GGUF holds settings in 32 bits


@dataclass(frozen=True)
class Config:
    """An object in a JSON file. A field that is absent reads as null."""

    label: str
    fields: Mapping[str, Any]
    goal: str = "GGUF"  # what is being written

    @staticmethod
    def read(files: ModelFiles, name: str) -> "Config":
        return Config(files.label_of(name), files.fields(name))

    def get(self, key: str) -> Any:
        return self.fields.get(key)

    def over(self, defaults: Mapping[str, Any]) -> "Config":
        return replace(self, fields={**defaults, **self.fields})

    def section(self, key: str) -> "Config":
        value = self.get(key) or {}
        if not isinstance(value, dict):
            raise self.refusal(key, "an object")
        return replace(self, fields=value)

    def count(self, key: str, default: int | None = None) -> int:
        value = default if self.get(key) is None else self.get(key)
        if type(value) is not int or not 0 < value <= _MAX_COUNT:
            raise self.refusal(key, "a positive whole number")
        return value

    def count_or_zero(self, key: str) -> int:
        return self.count(key) if self.get(key) else 0

    def number(self, key: str, default: float | None = None) -> float:
        value = default if self.get(key) is None else self.get(key)
        if not isinstance(value, int | float) or not 0 < value < _MAX_NUMBER:
            raise self.refusal(key, "a positive number")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        if not isinstance(values := self.get(key), list) or len(values) != count:
            raise self.refusal(key, f"a list of {count} numbers")
        return [replace(self, fields={key: each}).number(key) for each in values]

    def require(self, key: str, supported: Iterable[object]) -> None:
        if self.get(key) not in (choices := list(supported)):
            raise self.refusal(key, " or ".join(map(json.dumps, choices)))

    def refusal(self, key: str, wanted: str) -> InputError:
        found = json.dumps(self.get(key), ensure_ascii=False)[:200] if key in self.fields else "missing"
        return InputError(f"{self.label}: {key} is {found}. To write {self.goal}, it must be {wanted}.")
