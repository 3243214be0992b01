"""sw.compile: the choice of a front end, and the object that stands for the compiled model."""

import copy
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

import torch
from torch import nn

from .._checkpoint.adapters import is_peft
from .._compat.torch_private import is_under_dispatch_mode
from .._model.state import ParallelState, uncompiled
from .compilation import Compilation
from .dynamo import Forward, through_dynamo
from .generation import Generation
from .script import Promoted, ScriptFrontEnd, places_own_collectives

Model = TypeVar("Model", bound=Callable[..., Any])

UNDER_MODE = "it is called under a dispatch mode, such as FlopCounterMode or a selective checkpoint"

_compilations: weakref.WeakKeyDictionary[Any, Compilation] = weakref.WeakKeyDictionary()


@overload
def compile(model: "torch.export.ExportedProgram", fullgraph: bool = ..., **options: bool) -> nn.Module: ...
@overload
def compile(model: Model, fullgraph: bool = ..., **options: bool) -> Model: ...
def compile(model: Any, fullgraph: bool = False, **options: bool) -> Any:
    """Turns a model's forward and backward into one optimized graph for each rank.

    The first call compiles. Once a size has changed, one captured graph serves all sizes, and each shape that
    comes often gets an optimized graph of its own.

    Args:
        model: A module, a function, an exported program or a TorchScript module. Parallelize it first.
        fullgraph: Whether code that cannot be captured is an error. If not, it runs eagerly and warns once.
        **options: Switches such as `inductor=True`, and passes to turn on or off. See
            docs/reference/compile.md#options.

    Returns:
        An object to call in place of `model`. A module keeps its methods, and shares its parameters, buffers
        and hooks with `model`.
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
    again = functools.partial(compile, fullgraph=fullgraph, **options)
    methods = {
        "_shardwright_part": staticmethod(functools.cache(lambda part: front_end(part, compilation))),
        "__reduce_ex__": lambda *_: (again, (model,)),
        "__deepcopy__": lambda _, memo: again(copy.deepcopy(model, memo)),
    }
    if isinstance(model, torch.jit.ScriptModule) and places_own_collectives(model):
        if "promote_linear" not in compilation.passes:
            return model
        return twin_of(model, promoted := Promoted(model), methods | promoted.members())
    forward = front_end(model, compilation)
    if isinstance(model, nn.Module) and generates_itself(model):
        methods["generate"] = _Own(type(model), "generate", generator(model, compilation))
    result = (
        twin_of(model, joining_first(model, forward), methods) if isinstance(model, nn.Module) else forward
    )
    _compilations[result] = compilation
    return result


def graphs(compiled: Any) -> list[str]:
    """The graphs that this rank has compiled so far, as text, oldest first.

    Args:
        compiled: What `sw.compile` returned. It has no graph before its first call.
    """
    if isinstance(compiled, torch.jit.ScriptModule) and compiled not in _compilations:
        return [str(compiled.graph)]
    if not callable(compiled) or compiled not in _compilations:
        raise TypeError("[shardwright] this has no graphs. Pass what sw.compile returned.")
    return _compilations[compiled].texts()


def front_end(model: Any, compilation: Compilation) -> Forward:
    forward = model.forward if isinstance(model, nn.Module) else model
    scripted = isinstance(model, torch.jit.ScriptModule)
    captured = ScriptFrontEnd(model, compilation) if scripted else through_dynamo(forward, compilation)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return forward(*args, **kwargs)
        # Such a mode wants to see the model's own operators, and would hide them from the recorder.
        if is_under_dispatch_mode():
            compilation.warn(UNDER_MODE)
            return forward(*args, **kwargs)
        return captured(*args, **kwargs)

    return call if scripted else functools.update_wrapper(call, forward, updated=())


def joining_first(model: nn.Module, forward: Forward) -> Forward:
    """For a model's compiled forward. peft's wrapper takes the arguments of the model in it, so that can join
    and compare them before the graph begins."""
    if not (is_peft(model) and (state := ParallelState.within(model))):
        return forward
    if not ParallelState.of(model):
        state.attach(model)

    @functools.wraps(forward, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        before, state.is_in_compiled_wrapper = state.is_in_compiled_wrapper, bool(state.scopes.open)
        try:
            return forward(*args, **kwargs)
        finally:
            state.is_in_compiled_wrapper = before

    return call


def generates_itself(model: nn.Module) -> bool:
    """A wrapper hands that to the model in it."""
    parallelized = [module for module in model.modules() if ParallelState.of(module)]
    return "generate" in vars(model) and parallelized == [model]


def generator(model: nn.Module, compilation: Compilation) -> Forward:
    """It has graphs of its own, so that what ends one of them leaves those of training whole."""

    @functools.cache
    def generating() -> nn.Module:
        generation = Generation(model, front_end(model, compilation.lenient()))
        return twin_of(model, generation.forward(), generation.members())

    def generate(*args: Any, **kwargs: Any) -> Any:
        state = ParallelState.of(model)
        assert state
        return state.generate(model if state.pipeline else generating(), *args, **kwargs)

    return generate


class _Own:
    """A method that outranks an entry in the instance's dictionary, which the twin shares with its model."""

    def __init__(self, kind: type[nn.Module], name: str, method: Forward) -> None:
        self.kind, self.name, self.method = kind, name, method

    def __get__(self, instance: object, owner: object = None) -> Any:
        return getattr(self.kind, self.name) if instance is None else self.method

    def __set__(self, instance: object, method: Forward) -> None:
        self.method = method


def twin_of(model: nn.Module, forward: Forward, methods: dict[str, Any]) -> nn.Module:
    """Another object with the model's own attributes, so that both always have the same mode and state."""
    kind = type(model)
    members = {"__module__": kind.__module__, "_shardwright_original": model, **methods}
    subclass: Any = types.new_class(kind.__name__, (kind,), {}, lambda body: body.update(members))
    subclass.forward = _Own(kind, "forward", forward)  # Only now, since __init_subclass__ may replace it.
    twin = object.__new__(subclass)
    object.__setattr__(twin, "__dict__", model.__dict__)
    return cast(nn.Module, twin)
