"""Replacements for methods of CUDA graphs, whose replays no operator sees. Each is handed the original."""

import weakref
from typing import Any

import torch

from .._model.state import parallelized_models
from .tensor_methods import Method

_watches: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _watch_of(graph: Any) -> Any:
    if graph not in _watches:
        _watches[graph] = torch.classes.shardwright.GraphWatch()
    return _watches[graph]


def capture_begin(original: Method, graph: Any, *args: Any, **kwargs: Any) -> None:
    if parallelized_models:
        _watch_of(graph).before_capture(torch.device("cuda", torch.cuda.current_device()))
    original(graph, *args, **kwargs)
    _watch_of(graph).begin_capture()


def capture_end(original: Method, graph: Any) -> None:
    try:
        _watch_of(graph).end_capture([p for model in parallelized_models for p in model.parameters()])
    finally:
        original(graph)


def replay(original: Method, graph: Any) -> None:
    watch, ran = _watch_of(graph), False
    try:
        watch.before_replay()
        original(graph)
        ran = True
    finally:
        watch.after_replay(ran)
