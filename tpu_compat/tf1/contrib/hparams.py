"""tf.contrib.training.HParams."""

from __future__ import annotations

import json
import numbers
import re
from collections.abc import Mapping
from typing import Any

from tpu_compat.tf1.contrib import needs_wheel

__all__ = ["HParams"]

_ASSIGNMENT = re.compile(
    r"\s*([A-Za-z][\w.]*)(?:\[\s*(\d+)\s*\])?\s*=\s*(?:\[([^\]]*)\]|([^,\[]*))\s*(?:,|$)"
)


class HParams:
    """Named hyperparameters, each of which keeps the type that it was first given."""

    def __init__(self, hparam_def: Any = None, model_structure: Any = None, **values: Any) -> None:
        if hparam_def is not None:
            needs_wheel.refuse("HParams from an HParamDef proto")
        self._hparam_types: dict[str, tuple[type, bool]] = {}
        self._model_structure = model_structure
        for name, value in values.items():
            self.add_hparam(name, value)

    def add_hparam(self, name: str, value: Any) -> None:
        if getattr(self, name, None) is not None:
            raise ValueError(
                f"The hyperparameter name {name} is taken. Use set_hparam to change it."
            )
        is_list = isinstance(value, list | tuple)
        if is_list and not value:
            raise ValueError(f"{name} is an empty list, so its type is unknown.")
        self._hparam_types[name] = type(value[0] if is_list else value), is_list
        setattr(self, name, value)

    def set_hparam(self, name: str, value: Any) -> None:
        kind, is_list = self._hparam_types[name]
        if isinstance(value, list) != is_list:
            raise ValueError(f"{name} takes {'a list' if is_list else 'one value'}, got {value!r}.")
        setattr(
            self,
            name,
            [_cast(name, kind, v) for v in value] if is_list else _cast(name, kind, value),
        )

    def del_hparam(self, name: str) -> None:
        if self._hparam_types.pop(name, None):
            delattr(self, name)

    def parse(self, values: str) -> HParams:
        """Override from text such as "rate=0.1,sizes=[8,4],name=small"."""
        overrides: dict[str, Any] = {}
        position = 0
        while position < len(values):
            match = _ASSIGNMENT.match(values, position)
            if match is None:
                raise ValueError(f"Cannot read hyperparameters from {values[position:]!r}.")
            position = match.end()
            name, index, several, one = match.groups()
            if name not in self._hparam_types:
                raise ValueError(f"There is no hyperparameter {name}.")
            if index is not None:
                needs_wheel.refuse(f"Setting {name}[{index}]")
            if name in overrides:
                raise ValueError(f"{name} is assigned twice in {values!r}.")
            kind, _ = self._hparam_types[name]
            texts = [one] if several is None else [t for t in re.split("[ ,]", several) if t]
            parsed = [_from_text(name, kind, text) for text in texts]
            overrides[name] = parsed[0] if several is None else parsed
        return self.override_from_dict(overrides)

    def override_from_dict(self, values_dict: Mapping[str, Any]) -> HParams:
        for name, value in values_dict.items():
            self.set_hparam(name, value)
        return self

    set_from_map = override_from_dict

    def parse_json(self, values_json: str) -> HParams:
        return self.override_from_dict(json.loads(values_json))

    def to_json(self, indent: Any = None, separators: Any = None, sort_keys: bool = False) -> str:
        plain = {name: value for name, value in self.values().items() if not callable(value)}
        return json.dumps(plain, indent=indent, separators=separators, sort_keys=sort_keys)

    to_proto = needs_wheel.refusing("as a proto")

    @staticmethod
    def from_proto(hparam_def: Any, import_scope: str | None = None) -> HParams:
        return HParams(hparam_def)

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._hparam_types}

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, key) if key in self else default

    def get_model_structure(self) -> Any:
        return self._model_structure

    def set_model_structure(self, model_structure: Any) -> None:
        self._model_structure = model_structure

    def __contains__(self, key: str) -> bool:
        return key in self._hparam_types

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in sorted(self.values().items()))

    def __repr__(self) -> str:
        return f"HParams({sorted(self.values().items())})"


def _cast(name: str, kind: type, value: Any) -> Any:
    if kind is type(None):
        return value
    mismatches = (
        issubclass(kind, str | bytes) and not isinstance(value, str | bytes),
        issubclass(kind, bool) != isinstance(value, bool),
        issubclass(kind, numbers.Integral) and not isinstance(value, numbers.Integral),
        issubclass(kind, numbers.Number) and not isinstance(value, numbers.Number),
    )
    if any(mismatches):
        raise ValueError(f"{name} is a {kind.__name__}, and cannot take {value!r}.")
    return value if isinstance(value, kind) else kind(value)


def _from_text(name: str, kind: type, text: str) -> Any:
    try:
        if kind is bool:
            return text in ("true", "True") or (text not in ("false", "False") and bool(int(text)))
        return kind(text)
    except (TypeError, ValueError):
        raise ValueError(f"{name} is a {kind.__name__}, and cannot take {text!r}.") from None
