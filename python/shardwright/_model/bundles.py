"""Telling the plugin which of a model's `F` parameters travel together: those of one block."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from .._compat.torch_private import own_parameters
from .._core.ops import ops
from .._core.placements import Placements
from .._core.tensors import is_sharded
from .blocks import listed_blocks

#: In elements. A larger block is cut up, since several blocks are gathered at any time.
LARGEST_BLOCK = 2**30
#: What lies around the blocks is one bundle if it is no larger than this, or than a block.
LARGEST_REST = 2**26
AROUND = -1

#: A module's dictionary of parameters, and a key. It finds the parameter even after that has been replaced.
Place = tuple[dict[str, Tensor | None], str]


class Bundles:
    def __init__(self, model: nn.Module, equal_replicas: bool) -> None:
        places = {
            parameter: (own_parameters(module), name)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False)
        }
        stored = [p for p in places if is_sharded(p) and Placements.of(p).has_stored]
        self.stored = [places[parameter] for parameter in stored]
        self.numbers = _numbers(model, stored) if stored else []
        self.equalized = list(places.values()) if equal_replicas else []
        ops.equalize_gradients(list(places), equal_replicas)
        self.declare()

    def declare(self) -> None:
        """Called before each use of the model, since casts, copies and pipelines make new tensors."""
        if self.stored:
            present = [(p, n) for p, n in zip(_at(self.stored), self.numbers, strict=True) if p is not None]
            ops.bundle_parameters([p for p, _ in present], [n for _, n in present])
        if self.equalized:
            ops.equalize_gradients([p for p in _at(self.equalized) if p is not None], True)


def _at(places: list[Place]) -> list[Tensor | None]:
    return [parameters[name] if name in parameters else None for parameters, name in places]  # noqa: SIM401


def _numbers(model: nn.Module, stored: Sequence[Tensor]) -> list[int]:
    """The number of each parameter's bundle."""
    owners: dict[Tensor, nn.Module] = {}
    for block in _blocks(model, _size(model)):
        for own in block.parameters():
            owners.setdefault(own, block)
    most = max([LARGEST_REST, *(min(_size(block), LARGEST_BLOCK) for block in set(owners.values()))])
    rest_fits = sum(p.numel() for p in stored if p not in owners) <= most

    numbers, number, size, before = [], 0, 0, None
    for parameter in stored:
        owner = owners.get(parameter)
        if owner is None and rest_fits:
            numbers.append(AROUND)
            continue
        if owner is not before or (
            size + parameter.numel() > LARGEST_BLOCK if owner is not None else size >= most
        ):
            number, size, before = number + 1, 0, owner
        size += parameter.numel()
        numbers.append(number)
    return numbers


def _blocks(module: nn.Module, total: int) -> Iterator[nn.Module]:
    """A block that is most of the model gives way to the blocks in it, or nothing could overlap."""
    for block in listed_blocks(module):
        yield from _blocks(block, total) if 2 * _size(block) > total and listed_blocks(block) else [block]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
