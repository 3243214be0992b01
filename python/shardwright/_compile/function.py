"""A straight-line function of tensors: recorded once for each signature, and then replayed."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.torch_private import TreeSpec, has_saved_tensors_hooks, tree_flatten, tree_unflatten, versions
from .._core.errors import cause_of
from .._core.ops import ops
from .._core.placements import Placements
from .._core.tensors import full, is_sharded
from .._model.state import mark_planned, unplanned_among
from .inductor import InductorStep
from .portions import Portions

MAX_VARIANTS = 16
#: How often one signature is recorded again because backward came with other gradients.
MAX_RETRIES = 2
#: The options that are no passes over a rank's graph, with their defaults.
SWITCHES = {"propagate": True, "reduce_gradients": False, "inductor": False, "verbose": False}
DEVICES = ("cpu", "cuda")


class Pass(NamedTuple):
    """A pass over a rank's graph, as the plugin describes it."""

    name: str
    default: bool
    with_inductor: bool
    touches_collectives: bool
    summary: str


def passes() -> list[Pass]:
    """In the order in which they run."""
    return [Pass(*record) for record in ops.passes()]


class Compilation:
    """The options and the results of one call of sw.compile."""

    def __init__(self, fullgraph: bool, options: dict[str, bool]) -> None:
        defaults = SWITCHES | {own.name: own.default for own in passes()}
        for name, value in {"fullgraph": fullgraph, **options}.items():
            if name not in (*defaults, "fullgraph"):
                raise TypeError(
                    f"[shardwright] compile has no option {name!r}. Use one of {', '.join(sorted(defaults))}."
                )
            if not isinstance(value, bool):
                raise TypeError(f"[shardwright] compile got {name}={value!r}. Pass True or False.")
        self.fullgraph = fullgraph
        self.on = {name for name, on in (defaults | options).items() if on}
        allowed = [own.name for own in passes() if own.with_inductor or "inductor" not in self.on]
        self.passes = [name for name in allowed if name in self.on]
        self.functions: list[StraightLine] = []
        self.warned = False
        #: If set, outputs are gathered, and this is told of each replay: its step, inputs and outputs.
        self.on_replay: Callable[[Any, list[Tensor], list[Tensor]], None] | None = None

    def texts(self) -> list[str]:
        return [
            variant.step.text()
            for line in self.functions
            for variant in line.variants.values()
            if not variant.refusal
        ]

    def forbid(self, cause: str) -> None:
        if self.fullgraph:
            raise RuntimeError(
                f"[shardwright] the model cannot run as one graph: {cause}. "
                "Change that code, or pass fullgraph=False to run it eagerly."
            )

    def warn(self, cause: str) -> None:
        self.forbid(cause)
        if not self.warned:
            self.warned = True
            warnings.warn(
                f"[shardwright] all or part of the model runs eagerly: {cause}. "
                "fullgraph=True makes this an error.",
                stacklevel=2,
            )


class Variant:
    """What a function became for one signature."""

    def __init__(self, step: Any, refusal: str, leaves: list[Any], tree: TreeSpec | None) -> None:
        self.step = self.runner = step
        self.refusal, self.tree = refusal, tree
        #: The results that are no tensors; Ellipsis stands for one that is.
        self.leaves = [... if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.written, self.reread, self.constant_outputs, self.random, self.log = step.facts()
        self.differentiable = len(self.constant_outputs) < self.leaves.count(...)
        self.portions: list[list[int]] = step.portions()
        self.stale = False
        self.retries = 0


class StraightLine:
    """Wraps a function whose work depends only on its tensors' signature and on its other arguments."""

    def __init__(self, function: Callable[..., Any], compilation: Compilation) -> None:
        self.function, self.compilation = function, compilation
        self.variants: dict[Any, Variant] = {}
        compilation.functions.append(self)

    def __call__(self, *args: Any) -> Any:
        inputs = [value for value in args if isinstance(value, Tensor)]
        others = (
            None if len(inputs) == len(args) else repr([... if isinstance(v, Tensor) else v for v in args])
        )
        variant = self.variants.get((ops.signature(inputs), others))
        if variant is None or variant.stale:
            variant = self.compile(args, inputs, variant)
            self.variants[ops.signature(inputs), others] = variant
            if len(self.variants) > MAX_VARIANTS:
                del self.variants[next(iter(self.variants))]
        if variant.refusal or variant.tree is None:
            self.compilation.forbid(variant.refusal)
            result = self.function(*args)
            self.compilation.warn(variant.refusal)
            return result

        if variant.differentiable:
            portions = Portions(variant.portions)
            outputs = Replay.apply(self, variant, args, portions, portions.chain(inputs), *inputs)
        else:
            outputs = variant.runner.forward(inputs)[0]
        if self.compilation.on_replay:
            self.compilation.on_replay(variant.step, inputs, outputs)
        remaining = iter(outputs)
        return tree_unflatten(
            [next(remaining) if leaf is ... else leaf for leaf in variant.leaves], variant.tree
        )

    def run_on(self, args: Sequence[Any], tensors: Sequence[Tensor]) -> tuple[list[Any], TreeSpec]:
        remaining = iter(tensors)
        return tree_flatten(self.function(*(next(remaining) if isinstance(v, Tensor) else v for v in args)))

    def compile(self, args: Sequence[Any], inputs: list[Tensor], earlier: Variant | None) -> Variant:
        on = self.compilation.on
        if "propagate" in on:
            self.lay_out(args, inputs)
        step = torch.classes.shardwright.Step(inputs)
        if earlier:
            step.learn_from(earlier.step)
        leaves: list[Any] = []
        tree, refusal = None, ""
        try:
            with _rehearsal():
                leaves, tree = self.record(step, args, inputs)
        except BaseException as error:
            if (
                step.met_error()
                or isinstance(error, torch.OutOfMemoryError)
                or not isinstance(error, Exception)
            ):
                step.abandon()
                raise
            cause = cause_of(error).strip().split("\n")[0].rstrip(".")
            refusal = cause or repr(error)
        variant = Variant(step, step.finish(refusal, self.compilation.passes, "verbose" in on), leaves, tree)
        variant.retries = earlier.retries + 1 if earlier else 0
        print(variant.log, end="", flush=bool(variant.log))
        if not variant.refusal:
            step.place_siblings(inputs)
        if "inductor" in on and not variant.refusal:
            variant.runner, variant.portions = InductorStep(step), []
        return variant

    def record(self, step: Any, args: Sequence[Any], inputs: list[Tensor]) -> tuple[list[Any], TreeSpec]:
        stand_ins = step.begin(inputs, False)
        # A saved rank holds its pieces of the parameters, not their gathered copies.
        if not self.compilation.on_replay:
            step.take_kept_copies(inputs)
        modes = (torch.is_grad_enabled(), _autocast_state())
        leaves, tree = self.run_on(args, stand_ins)
        if modes != (torch.is_grad_enabled(), _autocast_state()):
            raise ValueError("it leaves grad mode or autocast changed")
        if not all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves):
            raise ValueError("it returns an object that is neither a tensor nor a number")
        outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if self.compilation.on_replay:
            outputs = [full(output) for output in outputs]
        cotangents = step.end_forward(outputs)
        if any(output.requires_grad for output in outputs):
            for stand_in in stand_ins if "reduce_gradients" in self.compilation.on else ():
                if stand_in.requires_grad:
                    stand_in.register_hook(
                        lambda gradient: None if gradient is None else ops.settle(gradient)
                    )
            # The recorder listens on this thread only.
            with torch.autograd.set_multithreading_enabled(False), _autocast([(False, None)] * len(DEVICES)):
                step.end_backward(_gradients(outputs, stand_ins, cotangents, False))
        return leaves, tree

    def lay_out(self, args: Sequence[Any], inputs: list[Tensor]) -> None:
        """Gives the parameters that the plan left out the splits that the others imply."""
        free = unplanned_among(inputs)
        parameters = [
            tensor for tensor in inputs if isinstance(tensor, torch.nn.Parameter) and is_sharded(tensor)
        ]
        if not free or not any(Placements.of(parameter).has_split for parameter in parameters):
            return
        step = torch.classes.shardwright.Step(inputs)
        try:
            with _rehearsal(), torch.no_grad():
                self.run_on(args, step.begin(inputs, True))
                print(step.lay_out(inputs, free, "verbose" in self.compilation.on), end="")
        except (RuntimeError, ValueError, IndexError) as error:
            # Anything else fails again in the recording, which reports it.
            if step.met_error() or isinstance(error, torch.OutOfMemoryError):
                raise
        finally:
            step.abandon()
        mark_planned(inputs)


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        line: StraightLine,
        variant: Variant,
        args: Sequence[Any],
        portions: Portions,
        link: Tensor | None,
        *inputs: Tensor,
    ) -> Any:
        ctx.line, ctx.variant, ctx.args, ctx.autocast = line, variant, args, _autocast_state()
        ctx.portions, ctx.link = portions, None if link is None else link.detach()
        ctx.inputs = list(inputs)
        for k in variant.written:
            ctx.inputs[k] = inputs[k].clone()
        ctx.versions = versions(ctx.inputs)
        ctx.generators = _generator_states() if variant.random else []
        outputs, saved = variant.runner.forward(inputs)
        # Autograd then reports a write to any tensor whose memory backward reads.
        visible = [*inputs, *outputs]
        ctx.save_for_backward(*(visible[k] for k in variant.reread), *saved)
        ctx.mark_non_differentiable(*(outputs[k] for k in variant.constant_outputs))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        variant: Variant = ctx.variant
        saved = ctx.saved_tensors[len(variant.reread) :]
        mismatch = variant.step.mismatch(gradients)
        variant.stale |= mismatch > 0 and variant.retries < MAX_RETRIES
        unused, count = (None, None, None, None, ctx.link), len(ctx.inputs)
        if mismatch == 2 or torch.is_grad_enabled():
            found = _differentiate_eagerly(ctx, gradients)
            if not variant.portions:
                return *unused, *found
            # Other cotangents may reach an input that has no portion.
            later = {k for group in variant.portions[1:] for k in group}
            ctx.portions.start(iter([[found[k] for k in group] for group in variant.portions]), count)
            return *unused, *(None if k in later else gradient for k, gradient in enumerate(found))
        variant.runner.hand_over(saved)
        del saved
        ctx.maybe_clear_saved_tensors()
        if not variant.portions:
            return *unused, *variant.runner.backward(gradients)
        return *unused, *ctx.portions.start(iter(variant.step.begin_backward(gradients).next, None), count)


def _differentiate_eagerly(ctx: Any, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Runs the function again, for a double backward or for gradients that the graph does not expect."""
    if versions(ctx.inputs) != ctx.versions:
        raise RuntimeError(
            "[shardwright] an input of a compiled model was changed in place before its backward. "
            "Change it after backward, or pass a clone."
        )
    twice = torch.is_grad_enabled()
    gpus = [generator.device.index for generator, _ in ctx.generators if generator.device.type == "cuda"]
    with torch.random.fork_rng(gpus), torch.enable_grad(), _autocast(ctx.autocast):
        for generator, state in ctx.generators:
            generator.set_state(state)
        inputs = [x.clone() if k in ctx.variant.written else x.view_as(x) for k, x in enumerate(ctx.inputs)]
        leaves, _ = ctx.line.run_on(ctx.args, inputs)
    return _gradients([leaf for leaf in leaves if isinstance(leaf, Tensor)], inputs, gradients, twice)


def _gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor | None], twice: bool
) -> list[Tensor | None]:
    pairs = [(y, dy) for y, dy in zip(outputs, cotangents, strict=True) if dy is not None and y.requires_grad]
    tracked = [x for x in inputs if x.requires_grad]
    if not pairs or not tracked:
        return [None] * len(inputs)
    roots, seeds = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(roots, tracked, seeds, create_graph=twice, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in inputs]


@contextlib.contextmanager
def _rehearsal() -> Iterator[None]:
    """Keeps a run that does not count from the caller's modes, and from hooks that count saved tensors."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        stack.enter_context(_autocast(_autocast_state()))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        if has_saved_tensors_hooks():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        yield


def _autocast_state() -> list[tuple[bool, torch.dtype | None]]:
    return [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in DEVICES]


@contextlib.contextmanager
def _autocast(state: Sequence[tuple[bool, torch.dtype | None]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device, (enabled, dtype) in zip(DEVICES, state, strict=True):
            if device == "cpu" or torch.cuda.is_initialized():
                stack.enter_context(torch.autocast(device, dtype, enabled))
        yield


def _generator_states() -> list[tuple[torch.Generator, Tensor]]:
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    return [(generator, generator.get_state()) for generator in generators]
