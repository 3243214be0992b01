"""Loads the plugin."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch._compile import _disable_dynamo

from .library import check_torch, library_path

check_torch()
torch.ops.load_library(library_path())
ops = torch.ops.shardwright

Function = TypeVar("Function", bound=Callable[..., Any])


def outside_graphs(function: Function) -> Function:
    """For a function that looks at layouts or pieces, which Dynamo's stand-ins for tensors do not have."""
    untraced = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (untraced if torch.compiler.is_dynamo_compiling() else function)(*args, **kwargs)

    return cast(Function, call)
