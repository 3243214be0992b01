"""Loads the plugin."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import torch

from .._compat.torch_private import disable_dynamo
from .library import check_torch, library_path

check_torch()
torch.ops.load_library(library_path())
if TYPE_CHECKING:
    from . import operators

    ops = operators
else:
    ops = torch.ops.shardwright

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def outside_graphs(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a function that looks at layouts or pieces, which Dynamo's stand-ins for tensors do not have."""
    untraced = disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return (untraced if torch.compiler.is_dynamo_compiling() else function)(*args, **kwargs)

    return call
