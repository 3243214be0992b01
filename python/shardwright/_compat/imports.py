"""Adapting other libraries once they load. Importing them takes seconds, which other programs are spared."""

import importlib.abc
import importlib.machinery
import sys
import warnings
from collections.abc import Callable
from typing import Any

_adapters: dict[str, Callable[[Any], None]] = {}


def _adapt(module: Any, adapt: Callable[[Any], None]) -> None:
    """A release that has renamed something must still import."""
    try:
        adapt(module)
    except AttributeError as error:
        warnings.warn(
            f"[shardwright] this release of {module.__name__} may not take sharded tensors: {error}",
            stacklevel=1,
        )


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _adapters else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: Any) -> None:
                execute(module)
                _adapt(module, _adapters[name])

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec


def when_loaded(name: str, adapt: Callable[[Any], None]) -> None:
    """Calls `adapt` with that module: now, or when it is imported."""
    if name in sys.modules:
        _adapt(sys.modules[name], adapt)
        return
    if not _adapters:
        sys.meta_path.insert(0, _Finder())
    _adapters[name] = adapt
