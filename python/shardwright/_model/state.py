"""What sw.parallelize leaves on a model, and what then happens around each call of it."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.torch_private import disable_dynamo, is_tracing
from .._core.errors import InputError
from .._core.mesh import meshes
from .._core.ops import ops, outside_graphs
from .._core.placements import Placements
from .._core.tensors import full, is_sharded
from .._core.walker import map_leaves, map_tensors
from .._plan.spec import PlanSpec
from . import late, prompts
from .arguments import Arguments, map_named, named_arguments, positional_names
from .blank import require_filled
from .bundles import Bundles
from .entries import Scopes, remove_hooks
from .inputs import InputRules, Inputs, has_whole_batches
from .review import Findings, compare_call
from .storage import Storage
from .sync_norms import unsynchronize

if TYPE_CHECKING:
    from .._plan.pipeline.schedule import Pipeline

#: Attributes: of a parallelized model, and of each of its modules.
STATE, NAME = "_shardwright_state", "_shardwright_name"

#: What sw.parallelize was called on, for code that is handed only tensors.
parallelized_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class ParallelState:
    """Copies and pickles of the model get their own. It does not refer to the model, so dropping the model
    frees its memory at once."""

    def __init__(
        self,
        model: nn.Module,
        mesh: str,
        spec: PlanSpec,
        rules: InputRules,
        pipeline: "Pipeline | None",
        storage: Storage,
    ) -> None:
        #: Where the inputs go: within a step of a pipeline, that is the stage's mesh.
        self.mesh = mesh
        self.spec, self.rules, self.pipeline, self.storage = spec, rules, pipeline, storage
        self.positional = positional_names(model)
        self.bundles: Bundles | None = None
        #: Parameters that the plan does not name, which sw.compile may lay out.
        self.unplanned = WeakIdKeyDictionary()
        self.blank = False  #: whether tensors from the meta device may still lack values
        self.called = False
        self.takes_static_cache = True  #: until a compiled `generate` has failed with one
        self.generating = self.is_in_compiled_wrapper = False
        self.scopes = Scopes(rules.on_accelerator)

    @staticmethod
    def of(model: nn.Module) -> "ParallelState | None":
        return vars(model).get(STATE)

    @staticmethod
    def within(model: nn.Module) -> "ParallelState | None":
        """That of the model, or of the first model that it wraps."""
        return next(filter(None, map(ParallelState.of, model.modules())), None)

    def take_stock(self, model: nn.Module) -> None:
        """Call once the model has other parameters."""
        self.bundles = Bundles(model, self.storage.equal_replicas)
        self.storage.declare(model)

    def adopt(self, model: nn.Module, parameters: Mapping[str, Tensor]) -> None:
        """In a pipeline they stay plain, so that the stage which uses them can take them as they are."""
        if not self.pipeline and late.adopt(parameters, self.mesh, self.storage):
            self.take_stock(model)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "unplanned": {}}

    def attach(self, model: nn.Module) -> None:
        """The hooks hold the state themselves, since tools that rebuild a module copy only its hooks."""
        remove_hooks(model, ParallelState)
        # TorchScript modules hide these methods, but run the hooks.
        nn.Module.register_forward_pre_hook(model, self.before, with_kwargs=True, prepend=True)
        nn.Module.register_forward_hook(model, self.after, always_call=True)
        vars(model)[STATE] = self
        if not isinstance(model, torch.jit.ScriptModule):
            vars(model)["__prepare_scriptable__"] = _refuse_capture
        if callable(getattr(type(model), "generate", None)):
            vars(model)["generate"] = functools.partial(self.generate, model)

    def generate(self, model: Any, /, *args: object, **kwargs: object) -> object:
        """The prompt is joined and compared once. What the loop makes of it is then nobody's piece."""
        if self.generating:
            return type(model).generate(model, *args, **kwargs)
        first = getattr(model, "main_input_name", "input_ids")
        # The prompt's mask has the prompt's rows, whether or not inputs= names it.
        aliases = {"inputs": first, "attention_mask": first}
        arguments = prompts.with_mask(model, (args, kwargs), first, self.rules, self.mesh)
        (args, kwargs), findings = self._reviewed(
            uncompiled(model), [first], arguments, aliases, prompts.padded_in_front(model)
        )
        whole = Scopes(False)
        whole.enter(self.mesh, findings)
        self.generating = True
        try:
            results = type(model).generate(model, *args, **kwargs)
            return map_tensors(full, results) if has_whole_batches() else results
        finally:
            self.generating = False
            whole.leave()

    def prepare(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Joins the ranks' pieces of the arguments, and checks the others and the model."""
        return (
            (args, kwargs) if self.generating else self._reviewed(model, self.positional, (args, kwargs))[0]
        )

    def _reviewed(
        self,
        model: nn.Module,
        positional: Sequence[str],
        arguments: Arguments,
        aliases: Mapping[str, str] | None = None,
        in_front: Sequence[str] = (),
    ) -> tuple[Arguments, Findings]:
        named = named_arguments(positional, arguments)
        inputs = Inputs(self.rules, self.mesh, named, aliases)
        if self.blank:
            require_filled(model, self.mesh)
            self.blank = False
        if not self.called and self.mesh in meshes:
            unsynchronize(model, meshes[self.mesh])
        findings = compare_call(model, self.mesh, inputs.given, named, self.positional, list(inputs.pieces))
        if findings.late and torch.is_grad_enabled():
            self.adopt(model, findings.late)
        if findings.pieces_differ:
            inputs.fill_absent()
        joined = inputs.joined(not self.called, in_front)
        self.called = True
        args = tuple(joined.pop(name) for name, _ in named[: len(arguments[0])])
        return (args, joined), findings

    def placed(self, name: str, value: object) -> object:
        """An argument, with its tensors where the plan has them."""

        def place(path: str, tensor: Tensor) -> Tensor:
            entry = self.spec.inputs.get(path)
            return (
                self.moved(tensor, entry.placements) if entry and len(entry.shape) == tensor.dim() else tensor
            )

        return map_leaves(Tensor, place, value, name)

    @outside_graphs
    def moved(self, tensor: Tensor, placements: Placements) -> Tensor:
        """`placements` are as in a plan, with no word for a pipeline's axis."""
        if self.pipeline and self.mesh == self.pipeline.map.mesh:
            placements = self.pipeline.map.on_whole_mesh(tensor.shape, placements, None)
        if Placements.of(tensor) == placements if is_sharded(tensor) else placements.is_whole:
            return tensor
        return ops.shard(tensor, self.mesh, str(placements))

    def before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        return None if self._is_in_wrappers_graph() else self._before(model, args, kwargs)

    def after(self, *_: object) -> None:
        if not self._is_in_wrappers_graph():
            self._after()

    def _is_in_wrappers_graph(self) -> bool:
        """A compiled wrapper that shares this state has done all the work outside its graph."""
        return torch.compiler.is_dynamo_compiling() and self.is_in_compiled_wrapper

    @disable_dynamo
    def _before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if torch.compiler.is_exporting() or is_tracing():
            _refuse_capture()
        arguments, findings = (args, kwargs), None
        # A wrapper that shares this state has joined the arguments already.
        if not (self.generating or self.scopes.open):
            arguments, findings = self._reviewed(model, self.positional, arguments)
            self.storage.begin_call(model, self.mesh)
        if self.bundles:
            self.bundles.declare()
        self.scopes.enter(self.mesh, findings)
        return map_named(self.positional, arguments, self.placed) if self.spec.inputs else arguments

    @disable_dynamo
    def _after(self) -> None:
        if self.storage.offload and len(self.scopes.open) <= 1:
            ops.offload_results("")
        self.scopes.leave()


def _refuse_capture() -> None:
    raise InputError(
        "a parallelized model cannot be scripted, traced or exported. Do that first, and pass the script "
        "module, or the exported program's module(), to sw.parallelize."
    )


def name_modules(model: nn.Module) -> None:
    for name, module in model.named_modules():
        vars(module)[NAME] = name


def module_name(module: nn.Module) -> str:
    """Its name within a parallelized model, or else its class's."""
    return vars(module).get(NAME) or type(module).__name__


def unplanned_among(tensors: Sequence[Tensor]) -> list[int]:
    """The positions of the parameters that no plan has named."""
    states: list[ParallelState] = [vars(model)[STATE] for model in parallelized_models]
    return [k for k, tensor in enumerate(tensors) if any(tensor in state.unplanned for state in states)]


def mark_planned(tensors: Sequence[Tensor]) -> None:
    for model in parallelized_models:
        for tensor in tensors:
            vars(model)[STATE].unplanned.pop(tensor, None)


def uncompiled(model: Any) -> Any:
    """What sw.compile was given, if it returned `model`."""
    return getattr(type(model), "_shardwright_original", model)


def compiled_parts(model: nn.Module, names: Iterable[str]) -> dict[nn.Module, Callable[..., Any]]:
    """If the model is compiled: for each of these submodules a forward, compiled alone with its options."""
    compile_part = getattr(type(model), "_shardwright_part", None)
    return {part: compile_part(part) for part in map(model.get_submodule, names)} if compile_part else {}
