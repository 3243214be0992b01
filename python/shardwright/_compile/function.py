"""A straight-line function of tensors: recorded once for each signature, and then replayed."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat.torch_private import TreeSpec, has_saved_tensors_hooks, tree_flatten, tree_unflatten, versions
from .._core.errors import cause_of
from .._core.ops import ops
from .._core.placements import Placements
from .._core.tensors import full, is_sharded
from .._core.traced_maps import Untraceable
from .._core.walker import tensors_in
from .._model.entries import Scopes
from .._model.moments import optimizers_of, place_moments
from .._model.state import mark_planned, unplanned_among
from .compilation import Compilation
from .contest import Contest, can_compete
from .culprits import Line, line_of_refusal, line_of_run
from .host_work import Cutter, watch_for_host_work
from .inductor import InductorStep
from .lineage import Lineage
from .replay import replay
from .rerun import DEVICES, autocast, autocast_state, gradients_of

MAX_VARIANTS = 16
#: In a graph for any shape, one is recorded once it has come so often within so many calls.
OFTEN, RECENT_CALLS = 3, 48
#: There a recording gives way to another only after so many calls without it.
IDLE_CALLS = 1024

#: The signature of a call's tensors, and its other arguments as text.
Key = tuple[int, str | None]


class Variant:
    """What a function became for one signature."""

    def __init__(
        self, step: Any, refusal: str, leaves: list[Any], tree: TreeSpec | None, touched: list[int]
    ) -> None:
        self.step = self.runner = step
        self.refusal, self.tree = refusal, tree
        #: What was refused, if that is one line.
        self.culprit: Line | None = None
        #: The results that are no tensors.
        self.leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        #: For each output of the graph, its positions among the results.
        self.places = _places_of_tensors(leaves)
        self.lineage = Lineage([] if refusal else [leaves[places[0]] for places in self.places])
        self.written, self.reread, self.constant_outputs, self.random, self.log = step.facts()
        #: The inputs whose versions eager code advances. Transposing a view in place does, with no write.
        self.touched = sorted({*self.written, *touched})
        self.differentiable = len(self.constant_outputs) < len(self.places)
        self.portions: list[list[int]] = step.portions()
        self.stale = False
        self.retries = 0
        self.contest: Contest | None = None
        #: Its recording has met work that needs the host. Then this is what runs, once that has been found.
        self.needs_host = False
        self.pieces: Callable[..., Any] | None = None


class StraightLine:
    """Wraps a function whose work depends only on its tensors' signature and on its other arguments."""

    def __init__(self, function: Callable[..., Any], compilation: Compilation) -> None:
        # Called as a module, a graph would print each exception that passes through it.
        self.function = function.forward if isinstance(function, torch.fx.GraphModule) else function
        self.graph = function if isinstance(function, torch.fx.GraphModule) else None
        self.compilation = compilation
        self.variants: dict[Key, Variant] = {}
        #: Without one, an operator that would read values gathers.
        self.cutter: Cutter | None = None
        self.reads_values = True
        #: What a warning names if no single line is at fault.
        self.source: Line | None = None
        compilation.functions.append(self)

    def __call__(self, *args: Any) -> Any:
        inputs = [value for value in args if isinstance(value, Tensor)]
        others = (
            None if len(inputs) == len(args) else repr([... if isinstance(v, Tensor) else v for v in args])
        )
        variant = self.variants.get(key := (ops.signature(inputs), others))
        if not self.wants_graph(key, variant):
            return self.function(*args)
        if variant is None and "propagate" in self.compilation.on:
            self.lay_out(args, inputs)
            variant = self.variants.get(key := (ops.signature(inputs), others))
        if variant is None or variant.stale:
            variant = self.variants[key] = self.compile(args, inputs, variant)
            if len(self.variants) > MAX_VARIANTS:
                del self.variants[next(iter(self.variants))]
        if variant.pieces:
            return variant.pieces(*args)
        if variant.needs_host and self.cutter:
            result, variant.pieces = self.cutter.run(args)
            if not variant.pieces:  # The operator has done without the values after all.
                variant.stale, variant.needs_host, self.reads_values = self.reads_values, False, False
            return result
        if variant.refusal or variant.tree is None:
            self.compilation.forbid(variant.refusal, variant.culprit or self.source)
            result = self.function(*args)
            self.compilation.warn(variant.refusal, variant.culprit or self.source)
            return result

        # Outside a model's call, one rank alone may call what has no gradient.
        is_joint = variant.differentiable or Scopes.anywhere
        runner = variant.contest.runner() if variant.contest and is_joint else variant.runner
        if variant.differentiable:
            outputs = replay(variant, runner, functools.partial(self.outputs_of, variant, args), inputs)
        else:
            outputs = runner.forward(inputs)[0]
        if self.compilation.on_replay:
            self.compilation.on_replay(variant.step, inputs, outputs)
        leaves = variant.leaves.copy()
        for output, places in zip(outputs, variant.places, strict=True):
            for place in places:
                leaves[place] = output
        return tree_unflatten(leaves, variant.tree)

    def wants_graph(self, key: Key, variant: Variant | None) -> bool:
        return True

    def texts(self) -> list[str]:
        return [variant.step.text() for variant in self.variants.values() if not variant.refusal]

    def outputs_of(self, variant: Variant, args: Sequence[Any], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Those of the variant's graph, but from eager code."""
        leaves, _ = self.run_on(args, tensors)
        return [leaves[places[0]] for places in variant.places]

    def run_on(self, args: Sequence[Any], tensors: Sequence[Tensor]) -> tuple[list[Any], TreeSpec]:
        remaining = iter(tensors)
        return tree_flatten(self.function(*(next(remaining) if isinstance(v, Tensor) else v for v in args)))

    def compile(self, args: Sequence[Any], inputs: list[Tensor], earlier: Variant | None) -> Variant:
        on = self.compilation.on
        step = torch.classes.shardwright.Step(inputs)
        if earlier:
            step.learn_from(earlier.step)
        leaves: list[Any] = []
        touched: list[int] = []
        tree, refusal, culprit = None, "", None
        needs_host = watch_for_host_work()
        try:
            with _rehearsal(), _ended_by_reads(bool(self.cutter) and self.reads_values):
                leaves, tree, touched = self.record(step, args, inputs, needs_host)
        except BaseException as error:
            if (
                step.met_error()
                or isinstance(error, torch.OutOfMemoryError | Untraceable)
                or not isinstance(error, Exception)
            ):
                step.abandon()
                raise
            cause = cause_of(error).strip().split("\n")[0].rstrip(".")
            refusal, culprit = cause or repr(error), line_of_run(error)
        refusal = step.finish(refusal, self.compilation.passes, "verbose" in on)
        if refusal and self.graph and not culprit:
            culprit = line_of_refusal(self.graph, refusal)
        variant = Variant(step, refusal, leaves, tree, touched)
        variant.needs_host, variant.culprit = needs_host(), culprit
        variant.retries = earlier.retries + 1 if earlier else 0
        print(variant.log, end="", flush=bool(variant.log))
        if not variant.refusal:
            step.place_siblings(inputs)
        # Inductor would not keep the draws between the two changes of the generator's state.
        if not variant.refusal and "shardwright::enter_draws" not in step.text():
            rival = InductorStep(
                step, len(variant.places), self.compilation.inductor_options, "inductor" in on
            )
            if "inductor" in on:
                variant.runner = rival
            elif self.compilation.measures and can_compete(step):
                variant.contest = Contest(step, rival)
        return variant

    def record(
        self, step: Any, args: Sequence[Any], inputs: list[Tensor], needs_host: Callable[[], bool]
    ) -> tuple[list[Any], TreeSpec, list[int]]:
        stand_ins = step.begin(inputs, False)
        # A saved rank holds its pieces of the parameters, not their gathered copies.
        if not self.compilation.on_replay:
            step.take_kept_copies(inputs)
        modes = (torch.is_grad_enabled(), autocast_state())
        before = versions(stand_ins)
        leaves, tree = self.run_on(args, stand_ins)
        if needs_host():
            raise ValueError("it has work that needs the host, such as random numbers for each shard")
        touched = [k for k, version in enumerate(versions(stand_ins)) if version != before[k]]
        if modes != (torch.is_grad_enabled(), autocast_state()):
            raise ValueError("it leaves grad mode or autocast changed")
        if not all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves):
            raise ValueError("it returns an object that is neither a tensor nor a number")
        outputs = [leaves[places[0]] for places in _places_of_tensors(leaves)]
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
            with torch.autograd.set_multithreading_enabled(False), autocast([(False, None)] * len(DEVICES)):
                step.end_backward(gradients_of(outputs, stand_ins, cotangents, False))
        return leaves, tree, touched

    def lay_out(self, args: Sequence[Any], inputs: list[Tensor]) -> None:
        """Gives the parameters that the plan left out the splits that the others imply."""
        free = unplanned_among(inputs)
        parameters = [
            tensor for tensor in inputs if isinstance(tensor, torch.nn.Parameter) and is_sharded(tensor)
        ]
        if not free or not any(Placements.of(parameter).has_split for parameter in parameters):
            return
        before = [Placements.of(parameter) for parameter in parameters]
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
        moved = [p for p, old in zip(parameters, before, strict=True) if Placements.of(p) != old]
        # Only a replicated axis has become split, so this sends nothing, and any order will do.
        for optimizer in optimizers_of(moved) if moved else ():
            with torch.inference_mode(False):
                place_moments(optimizer)


class AnyShape(StraightLine):
    """Wraps a captured graph whose sizes are symbols. A rare shape runs that once, under the eager rules,
    since recording it would cost more than its replays could gain."""

    def __init__(self, graph: torch.fx.GraphModule, compilation: Compilation) -> None:
        super().__init__(graph, compilation)
        self.code, self.calls = graph.code, 0
        self.recent: collections.deque[object] = collections.deque(maxlen=RECENT_CALLS)
        self.last_calls: dict[Key, int] = {}

    def wants_graph(self, key: Key, variant: Variant | None) -> bool:
        self.calls += 1
        if variant is None and not self.compilation.on_replay:
            # The sizes are among the other arguments. A signature repeats only while its graph is kept.
            self.recent.append(sizes := key[1])
            if self.recent.count(sizes) < OFTEN:
                return False
            if len(self.variants) >= MAX_VARIANTS:
                idlest = min(self.variants, key=lambda own: self.last_calls.get(own, 0))
                if self.calls - self.last_calls.get(idlest, 0) < IDLE_CALLS:
                    return False
                del self.variants[idlest]
                self.last_calls.pop(idlest, None)
        self.last_calls[key] = self.calls
        return True

    def texts(self) -> list[str]:
        return [f"# for any shape{self.code}", *super().texts()]


class Piece(AnyShape):
    """A part of a graph that has been cut around work on the host. Its inputs' layouts may depend on values,
    so it too records only what comes often."""

    def __call__(self, *args: Any) -> Any:
        is_simple = all(type(arg) in (Tensor, torch.nn.Parameter) or not tensors_in(arg) for arg in args)
        return super().__call__(*args) if is_simple else self.function(*args)

    def texts(self) -> list[str]:
        return StraightLine.texts(self)


@contextlib.contextmanager
def _ended_by_reads(is_ended: bool) -> Iterator[None]:
    ops.reads_end_recording(is_ended)
    try:
        yield
    finally:
        ops.reads_end_recording(False)


def _places_of_tensors(leaves: list[Any]) -> list[list[int]]:
    places: dict[int, list[int]] = {}
    for k, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            places.setdefault(id(leaf), []).append(k)
    return list(places.values())


@contextlib.contextmanager
def _rehearsal() -> Iterator[None]:
    """Keeps a run that does not count from the caller's modes, and from hooks that count saved tensors."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        stack.enter_context(autocast(autocast_state()))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        if has_saved_tensors_hooks():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        yield
