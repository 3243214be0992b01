"""Running users' own kernels and operators on sharded tensors."""

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .._compat.dynamo_private import constant_in_graphs, keep_while_tracing
from .._compat.torch_private import operator_name
from .closeness import NUDGES, Gap, Precision, allowance, coarsest, gap_between, nudge
from .draws import draws_of_shard
from .errors import InputError
from .mesh import mesh_name
from .ops import ops, outside_graphs
from .placements import Placements, PlacementsLike, Replicate, as_text
from .tensors import full, is_sharded, shard
from .traced_maps import Rule, can_stay_in_graph, in_graph, key_of, rules
from .walker import leaves_in, map_tensors, tensors_in

MAX_CHECKED_LAYOUTS = 2000
COMPARED: Any = (Tensor, int, float, complex, str)
FAULTS = (AssertionError, RuntimeError, IndexError, ValueError)

#: While sw.verify runs, it makes the calls of local_map. It gets the function, its wrapper and the arguments.
watchers: list[Callable[..., Any]] = []


def local_map(
    function: Callable[..., Any],
    inputs: Sequence[PlacementsLike | None],
    outputs: Sequence[PlacementsLike | None] | str,
    mesh: DeviceMesh | None = None,
) -> Callable[..., Any]:
    """Wraps a function that needs plain tensors, such as a kernel that takes raw pointers, for sharded ones.

    The wrapper moves each argument to its placements, calls `function` on this rank's shards, and makes
    sharded tensors of the results. It is differentiable, and every rank must call it. The placements
    are your promise that this gives what `function` gives on whole tensors; `sw.check_rule` and `sw.verify`
    test it. From PyTorch's default generators, each shard draws its own numbers, and replicas equal ones.

    Args:
        function: It gets and returns plain tensors.
        inputs: Placements for each positional argument, and `None` for one that is no tensor.
        outputs: The same for each result.
        mesh: By default, that of the first sharded argument; if none is sharded, `function` runs as it is.

    Returns:
        The wrapper.
    """
    if torch.compiler.is_dynamo_compiling() and can_stay_in_graph():
        return functools.partial(_call_new, function, (inputs, outputs, mesh))
    on_shards = _wrapper(function, inputs, outputs, mesh)

    @outside_graphs
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        return watchers[-1](function, on_shards, args, kwargs) if watchers else on_shards(*args, **kwargs)

    @functools.wraps(function)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and can_stay_in_graph():
            return in_graph(key_of(on_shards, id(on_shards)), function, *args, **kwargs)
        return eagerly(*args, **kwargs)

    return mapped


def _call_new(function: Callable[..., Any], rule: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper that a traced forward has made. The graph may end before it is called."""
    if torch.compiler.is_dynamo_compiling() and can_stay_in_graph():
        return in_graph(_key_of_new(function, id(function), *rule), function, *args, **kwargs)
    return _call_eagerly(function, rule, args, kwargs)


@outside_graphs
def _call_eagerly(function: Callable[..., Any], rule: tuple[Any, ...], args: Any, kwargs: Any) -> Any:
    return local_map(function, *rule)(*args, **kwargs)


@constant_in_graphs
def _key_of_new(function: Callable[..., Any], guarded: int, *rule: Any) -> int:
    keep_while_tracing(wrapper := _wrapper(function, *rule))
    return key_of(wrapper, guarded)


def _wrapper(
    function: Callable[..., Any],
    inputs: Sequence[PlacementsLike | None],
    outputs: Sequence[PlacementsLike | None] | str,
    mesh: DeviceMesh | None,
) -> Callable[..., Any]:
    if isinstance(inputs, str):
        inputs = [inputs]
    results = [outputs] if isinstance(outputs, str) else outputs

    def on_shards(*args: Any, **kwargs: Any) -> Any:
        _check_count("inputs", inputs, len(args))
        placed = {
            k: as_text(p) for k, p in enumerate(inputs) if p is not None and isinstance(args[k], Tensor)
        }
        others = [value for k, value in enumerate(args) if k not in placed]
        if any(map(is_sharded, tensors_in([others, kwargs]))):
            raise InputError(
                "local_map got a sharded tensor that has no placements. "
                "Pass it by position, with an entry in inputs=."
            )
        sharded = [args[k] for k in placed if is_sharded(args[k])]
        if mesh is None and not sharded:
            return function(*args, **kwargs)
        name = ops.mesh_of(sharded[0]) if mesh is None else mesh_name(mesh)
        pieces, divided = ops.enter_local([args[k] for k in placed], name, list(placed.values()))
        by_position = dict(zip(placed, pieces, strict=True))
        named = [Placements.parse(p) for p in (*placed.values(), *results) if p is not None]
        apart = [any(p[a : a + 1] != (Replicate(),) for p in named) for a in range(len(named[0]))]
        with draws_of_shard(name, apart, any(piece.is_cuda for piece in pieces)):
            returned = function(*(by_position.get(k, value) for k, value in enumerate(args)), **kwargs)

        several = isinstance(returned, tuple | list)
        values = returned if several else [returned]
        _check_count("outputs", results, len(values))
        wrapped = tuple(
            value
            if placements is None or value is None
            else ops.leave_local(value, name, as_text(placements), divided)
            for value, placements in zip(values, results, strict=True)
        )
        return wrapped if several else wrapped[0]

    rules[on_shards] = Rule(inputs, results, mesh)
    return on_shards


def _check_count(name: str, entries: Sequence[object], count: int) -> None:
    if len(entries) != count:
        raise InputError(
            f"local_map's {name}= has {len(entries)} entries, but the function has "
            f"{count} {name}. Give one for each, and None for what is no tensor."
        )


@outside_graphs
def all_to_all(
    rows: Tensor, counts: Sequence[int] | Tensor, mesh: DeviceMesh, axis: str
) -> tuple[Tensor, list[int]]:
    """Exchanges rows of a plain tensor along one mesh axis, as expert parallelism does inside `sw.local_map`.

    It is differentiable, and every rank of the axis must call it.

    Args:
        rows: This rank's rows, sorted by the coordinate that they go to.
        counts: How many rows go to each coordinate.
        mesh: The mesh.
        axis: The name of one of its axes.

    Returns:
        The rows that arrive, in the order of their senders, and how many came from each.
    """
    numbers = counts.tolist() if isinstance(counts, Tensor) else list(counts)
    return ops.all_to_all(rows, mesh_name(mesh), axis, numbers)


def register_rule(op: object, notation: str, reduces: str = "") -> None:
    """Tells how an operator of your own runs on shards, so that its operands need not be gathered.

    Args:
        op: The operator, or its name, such as `"mylib::op"`.
        notation: Its dims in einsum notation, such as `"m k, k n -> m n"`.
        reduces: The dims that it sums over, such as `"k"`. Splitting one leaves a partial sum.
    """
    ops.register_rule(operator_name(op), notation, reduces)


def check_rule(op: Callable[..., Any], mesh: DeviceMesh, *args: Any, **kwargs: Any) -> int:
    """Tests an operator on each layout of its positional tensors. Every rank must call this.

    It compares the results, be they tensors or Python values, and what the operator writes to its arguments.
    It allows for rounding as `sw.verify` does, and every try draws the same random numbers.

    Args:
        op: The operator, or any function of tensors, such as one from `sw.local_map`.
        mesh: The ranks to try it on.
        *args: Its arguments, with plain tensors that are the same on every rank. They may be in lists.
        **kwargs: Its keyword arguments, whose tensors stay plain.

    Returns:
        How many layouts were tried: all, or a sample of 2,000.

    Raises:
        AssertionError: A layout gives another result than plain tensors do.
    """
    tensors = tensors_in(args)

    def results(change: Callable[[int, Tensor], Tensor]) -> list[Any]:
        numbers = itertools.count()
        operands = map_tensors(lambda tensor: change(next(numbers), tensor.detach().clone()), args)
        options = map_tensors(lambda tensor: tensor.detach().clone(), kwargs)
        with torch.random.fork_rng([torch.cuda.current_device()] if mesh.device_type == "cuda" else []):
            return leaves_in(COMPARED, [op(*operands, **options), operands, options])

    expected = results(lambda _, tensor: tensor)
    precision = coarsest(tensors_in(expected))

    @functools.cache
    def nudged(seed: int) -> list[Any]:
        def change(k: int, tensor: Tensor) -> Tensor:
            nudge(tensor, precision, seed * (len(NUDGES) * k + 1))
            return tensor

        with contextlib.suppress(*FAULTS):  # The operator may insist on what a nudge spoils.
            return results(change)
        return []

    slots = [["R", *(f"S{d}" for d in range(tensor.dim()))] for tensor in tensors for _ in range(mesh.ndim)]
    layouts = list(itertools.islice(itertools.product(*slots), MAX_CHECKED_LAYOUTS + 1))
    if len(layouts) > MAX_CHECKED_LAYOUTS:
        seeded = random.Random(0)
        layouts = [tuple(map(seeded.choice, slots)) for _ in range(MAX_CHECKED_LAYOUTS)]

    def attempt(texts: list[str]) -> None:
        with _failing_together(mesh, f"the rule fails on {texts}"):
            found = results(lambda k, tensor: shard(tensor, mesh, texts[k]))
        with _failing_together(mesh, f"the rule is wrong on {texts}"):
            found = [full(value) if isinstance(value, Tensor) else value for value in found]
            if len(found) != len(expected):
                raise AssertionError("it returns another number of results")
            for k, (got, want) in enumerate(zip(found, expected, strict=True)):
                others = (other[k] for other in map(nudged, NUDGES) if len(other) == len(expected))
                if fault := _fault_of(got, want, precision, others):
                    raise AssertionError(f"value {k} of its results and arguments {fault}")

    for words in layouts:
        attempt([",".join(words[n : n + mesh.ndim]) for n in range(0, len(words), mesh.ndim)])
    return len(layouts)


def _fault_of(got: Any, want: Any, precision: Precision, nudged: Iterator[Any]) -> str:
    """How `got` differs by more than rounding, if it does. `nudged` gives `want` for nudged inputs."""

    def form(value: Any) -> str:
        return ops.describe(value) if isinstance(value, Tensor) else type(value).__name__

    def dense(value: Any) -> Tensor:
        wide = torch.complex128 if isinstance(value, complex) else torch.float64
        return value.to_dense() if isinstance(value, Tensor) else torch.tensor(value, dtype=wide)

    if form(got) != form(want):
        return f"is {form(got)}, but should be {form(want)}"
    if not isinstance(want, Tensor | float | complex):
        return "" if got == want else f"is {got!r}, but should be {want!r}"
    gap, moved = gap_between(dense(got), dense(want), precision), Gap()
    while gap.share_of(allowance(precision, moved)) > 1:
        if (other := next(nudged, None)) is None:
            if not isinstance(want, Tensor):
                return f"is {got!r}, but should be {want!r}"
            return f"is off by {gap.overall:.2g} of its size, and by up to {gap.worst:.2g} in one element"
        if form(other) == form(want):
            moved = moved.widest(gap_between(dense(other), dense(want), precision, "ignored"))
    return ""


@contextlib.contextmanager
def _failing_together(mesh: DeviceMesh, verdict: str) -> Iterator[None]:
    """A piece may fail, or be wrong, on one rank alone, and the others must not wait for it in a gather."""
    failure = ""
    try:
        yield
    except FAULTS as error:
        failure = str(error) or repr(error)
    if ops.first_difference([failure], mesh_name(mesh)) >= 0 or failure:
        raise AssertionError(f"[shardwright] {verdict}: {failure or 'see the other ranks'}")
