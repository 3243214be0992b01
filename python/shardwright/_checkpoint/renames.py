"""Which keys of a pretrained file make which of a model's tensors. transformers keeps tables of that."""

import copy
import importlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from .._model.construct import is_transformers


class Conversion:
    """Stored tensors that are stacked, split or permuted to give the model's, such as a layer's experts."""

    def __init__(self, model: Any, converter: Any, target: str) -> None:
        self.model, self.converter, self.target = model, converter, target
        self.sources: dict[str, str] = {}

    def run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.sources.items():
            converter.add_tensor(self.target, key, pattern, read(key))
        results = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def _tables(model: nn.Module) -> Any:
    """transformers' module of conversions, from its version 5 on."""
    try:
        return importlib.import_module("transformers.core_model_loading") if is_transformers(model) else None
    except ImportError:
        return None


def _by_number(key: str) -> list[Any]:
    return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"(\d{1,18})", key))]


def follow(
    model: nn.Module, keys: Iterable[str], tensors: Mapping[str, Tensor], rename: Callable[[str], str]
) -> tuple[dict[str, str], list[Conversion]]:
    """The stored key for each name that is read as it is, and the conversions that make the others."""
    tables = _tables(model)
    renamings: list[Any] = []
    converters: list[Any] = []
    if tables:
        for step in importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(
            model
        ):
            (converters if isinstance(step, tables.WeightConverter) else renamings).append(step)
    prefix = f"{getattr(model, 'base_model_prefix', '')}."

    def known(name: str) -> str | None:
        return next((n for n in (name, prefix + name, name.removeprefix(prefix)) if n in tensors), None)

    direct: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    for key in sorted(keys, key=_by_number):
        given = rename(key)
        renamed, pattern = tables.rename_source_key(given, renamings, converters) if tables else (given, None)
        name = known(renamed)
        if name and pattern is not None:
            converter = next(c for c in converters if pattern in c.source_patterns)
            conversions.setdefault(name, Conversion(model, converter, name)).sources[key] = pattern
        elif name := name or known(given):
            direct[name] = key
    return direct, list(conversions.values())


def as_stored(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undoes the conversions that loading would apply to these names, so that they are not applied twice."""
    direct, _ = follow(model, tensors, tensors, str)
    changed = {name: tensor for name, tensor in tensors.items() if direct.get(name) != name}
    kept = {name: tensor for name, tensor in tensors.items() if name not in changed}
    return kept | (_tables(model).revert_weight_conversion(model, changed) if changed else {})
