"""sw.compile: the choice of a front end, and the object that stands for the compiled model."""

import copy
import functools
import logging
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

import torch
from torch import nn

from ._compile_script import ScriptFrontEnd, places_own_collectives, promoted
from ._compile_step import Compilation, StraightLine

Model = TypeVar("Model", bound=Callable[..., Any])
Forward = Callable[..., Any]

_compilations: weakref.WeakKeyDictionary[Any, Compilation] = weakref.WeakKeyDictionary()


@overload
def compile(model: "torch.export.ExportedProgram", fullgraph: bool = ..., **options: bool) -> nn.Module: ...
@overload
def compile(model: Model, fullgraph: bool = ..., **options: bool) -> Model: ...
def compile(model: Any, fullgraph: bool = False, **options: bool) -> Any:
    """The model, run as one graph per rank. It shares its parameters, buffers and hooks with `model`.

    Takes a module, a function, an exported program or a TorchScript module. What cannot be captured runs
    eagerly with one warning, or with `fullgraph` is an error. docs/compile.md lists the options.
    Every rank must call the result alike.
    """
    compilation = Compilation(fullgraph, options)
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if not callable(model):
        raise TypeError(
            f"[shardwright] cannot compile a {type(model).__name__}. "
            "Pass a module, a function, an exported program or a TorchScript module."
        )
    model = uncompiled(model)
    if isinstance(model, torch.jit.ScriptModule) and places_own_collectives(model):
        return promoted(model) if "promote_linear" in compilation.passes else model
    forward = front_end(model, compilation)
    again = functools.partial(compile, fullgraph=fullgraph, **options)
    copying = {
        "__reduce_ex__": lambda *_: (again, (model,)),
        "__deepcopy__": lambda _, memo: again(copy.deepcopy(model, memo)),
    }
    result = twin_of(model, forward, copying) if isinstance(model, nn.Module) else forward
    _compilations[result] = compilation
    return result


def graphs(compiled: Any) -> list[str]:
    """This rank's graphs so far, as text, oldest first."""
    if isinstance(compiled, torch.jit.ScriptModule) and compiled not in _compilations:
        return [str(compiled.graph)]
    if not callable(compiled) or compiled not in _compilations:
        raise TypeError("[shardwright] this has no graphs. Pass what sw.compile returned.")
    return _compilations[compiled].texts()


def uncompiled(model: Any) -> Any:
    return getattr(type(model), "_shardwright_original", model)


def front_end(model: Any, compilation: Compilation) -> Forward:
    if isinstance(model, torch.jit.ScriptModule):
        return ScriptFrontEnd(model, compilation)
    return _through_dynamo(model.forward if isinstance(model, nn.Module) else model, compilation)


def _through_dynamo(forward: Forward, compilation: Compilation) -> Forward:
    from torch._dynamo import config, exc

    def entry(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def backend(graph: torch.fx.GraphModule, _: list[Any]) -> Forward:
        return StraightLine(graph, compilation).__call__

    # Dynamo's cache and its limit belong to a code object, so each model gets its own.
    entry.__code__ = entry.__code__.replace()
    run: Forward = torch.compile(entry, backend=backend, fullgraph=True, dynamic=False)
    in_pieces = False
    # Models log notices from forward, which would otherwise end the graph.
    quiet: set[Any] = config.ignore_logging_functions
    names = ("debug", "info", "warning", "info_once", "warning_once")
    notices = {getattr(logging.Logger, name) for name in names if hasattr(logging.Logger, name)}

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal run, in_pieces
        added = notices - quiet
        quiet.update(added)
        try:
            return run(*args, **kwargs)
        except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
            too_many = isinstance(error, exc.FailOnRecompileLimitHit)
            cause = "its shapes or Python state keep changing" if too_many else _first_lines(error)
            compilation.forbid(cause)
            divisible = not in_pieces and (too_many or isinstance(error, exc.Unsupported | exc.UserError))
        finally:
            quiet.difference_update(added)
        if divisible:
            compilation.warn(cause)
            run, in_pieces = torch.compile(entry, backend=backend, dynamic=False), True
            return call(*args, **kwargs)
        # If the call itself is wrong, this raises the model's own error, and nothing changes.
        result = forward(*args, **kwargs)
        compilation.warn(cause)
        run = forward
        return result

    return functools.update_wrapper(call, forward, updated=())


def _first_lines(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    place = [line for line in lines if line.startswith('File "')][-1:]
    return "; ".join([*lines[:2], *place])[:600] or type(error).__name__


class _OwnForward:
    """Outranks a `forward` in the instance's dictionary, which the twin shares with its model."""

    def __init__(self, kind: type[nn.Module], forward: Forward) -> None:
        self.kind, self.forward = kind, forward

    def __get__(self, instance: object, owner: object = None) -> Forward:
        return self.kind.forward if instance is None else self.forward

    def __set__(self, instance: object, forward: Forward) -> None:
        self.forward = forward


def twin_of(model: nn.Module, forward: Forward, methods: dict[str, Any]) -> nn.Module:
    """Another object with the model's own attributes, so that both always have the same mode and state."""
    kind = type(model)
    members = {"__module__": kind.__module__, "_shardwright_original": model, **methods}
    members["forward"] = _OwnForward(kind, forward)
    twin: Any = object.__new__(types.new_class(kind.__name__, (kind,), {}, lambda body: body.update(members)))
    object.__setattr__(twin, "__dict__", model.__dict__)
    return cast(nn.Module, twin)
