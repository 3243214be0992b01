"""A data loader that gives every rank the whole batch, as sharded tensors, while each reads only its rows.

The loader stays an ordinary one for a single device, which libraries may inspect and build again. Its
collate function carries the mark, and iterating runs a copy that reads this rank's part.
"""

import collections
import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from .._core.draws import draws_of_shard
from .._core.errors import InputError
from .._core.ops import ops
from .._core.walker import leaves_in
from .._model import host_draws
from .._model.inputs import on_whole_batches
from .batches import Part, Reader, cut_batch, whole_batch
from .feeding import Feeding

#: An attribute of a loader: the copy that runs for it, whose workers may persist.
READING = "_shardwright_reading"
OPTIONS = (
    "num_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class Marked:
    """A collate function whose loader feeds a parallelized model."""

    def __init__(self, collate: Callable[[Any], Any], feeding: Feeding) -> None:
        self.collate, self.feeding = collate, feeding

    def __call__(self, samples: Any) -> Any:
        return self.collate(samples)


class Grouped:
    """A batch sampler that joins so many batches of another into one."""

    def __init__(self, batch_sampler: Any, count: int) -> None:
        self.batch_sampler, self.count = batch_sampler, count
        self.sampler = getattr(batch_sampler, "sampler", None)

    def __iter__(self) -> Iterator[list[Any]]:
        batches = iter(self.batch_sampler)
        while joined := [index for batch in itertools.islice(batches, self.count) for index in batch]:
            yield joined

    def __len__(self) -> int:
        return -(-len(self.batch_sampler) // self.count)

    def set_epoch(self, epoch: int) -> None:
        getattr(self.batch_sampler, "set_epoch", lambda _: None)(epoch)


def for_whole_batches(loader: Any, feeding: Feeding, per_rank: bool) -> Any:
    """With `per_rank`, the loader's batch size is what each data-parallel rank is to get."""
    if isinstance(loader.collate_fn, Marked):
        return loader
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise InputError(
            f"a {type(loader).__name__} iterates in a way of its own, so its batches cannot be split. Pass a "
            "DataLoader with a collate_fn, or keep it outside the trainer and give each rank its own rows."
        )
    count, sampler = feeding.size if per_rank else 1, getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, DistributedSampler):  # In place, since the program calls its set_epoch.
        sampler.num_replicas, sampler.rank = 1, 0
        sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
    batching: dict[str, Any] = {"batch_size": loader.batch_size and loader.batch_size * count}
    if isinstance(loader.dataset, IterableDataset):
        batching["drop_last"] = loader.drop_last
    elif loader.batch_sampler is None:
        batching["sampler"] = loader.sampler
    elif type(own := loader.batch_sampler) is BatchSampler:
        batching = {"batch_size": own.batch_size * count, "sampler": own.sampler, "drop_last": own.drop_last}
    else:
        batching = {"batch_sampler": Grouped(own, count) if count > 1 else own}
    options = {name: getattr(loader, name) for name in OPTIONS}
    return DataLoader(loader.dataset, collate_fn=Marked(loader.collate_fn, feeding), **batching, **options)


def iterate(original: Callable[[Any], Any], loader: Any) -> Any:
    if not isinstance(loader.collate_fn, Marked):
        return original(loader)
    if READING not in vars(loader):
        vars(loader)[READING] = _Reading(loader)
    return vars(loader)[READING].begin()


class _OwnRows:
    """A batch sampler for this rank's rows of another's batches. It keeps those until they are taken."""

    def __init__(self, batch_sampler: Iterable[Any], feeding: Feeding) -> None:
        self.batch_sampler, self.feeding = batch_sampler, feeding
        self.batches: Iterator[Any] = iter(())
        self.issued: collections.deque[list[Any]] = collections.deque()

    def restart(self) -> None:
        self.issued.clear()
        self.batches = (list(batch) for batch in self.batch_sampler)

    def prime(self) -> None:
        """A sampler draws its order when it is first asked. Workers have done that already."""
        if not self.issued:
            self.batches = itertools.chain(list(itertools.islice(self.batches, 1)), self.batches)

    def __iter__(self) -> Iterator[list[Any]]:
        while (batch := next(self.batches, None)) is not None:
            self.issued.append(batch)
            # A rank without rows reads one all the same, for the form of its empty pieces.
            yield batch[self.feeding.own_rows(len(batch))] or batch[:1]


class _Reading:
    def __init__(self, loader: Any) -> None:
        self.feeding, self.collate = loader.collate_fn.feeding, loader.collate_fn.collate
        options = {name: getattr(loader, name) for name in OPTIONS}
        self.rows = None
        if isinstance(loader.dataset, IterableDataset):
            options |= {
                "batch_size": loader.batch_size,
                "drop_last": loader.drop_last,
                "collate_fn": self.collate,
            }
        elif loader.batch_sampler is None:
            options |= {"batch_size": None, "sampler": loader.sampler, "collate_fn": self.collate}
        else:
            self.rows = _OwnRows(loader.batch_sampler, self.feeding)
            options |= {"batch_sampler": self.rows, "collate_fn": Reader(self.collate, self.feeding)}
        coordinate = self.feeding.coordinate if self.rows else 0
        options["worker_init_fn"] = functools.partial(_seed_worker, coordinate, loader.worker_init_fn)
        self.loader = DataLoader(loader.dataset, **options)

    def begin(self) -> Iterator[Any]:
        with self._first_ranks_draws():
            if self.rows:
                self.rows.restart()
            parts = iter(self.loader)
            if self.rows:
                self.rows.prime()
        return self._batches(parts)

    def _batches(self, parts: Iterator[Any]) -> Iterator[Any]:
        with on_whole_batches():
            while batch := self._from_rows(parts, self.rows) if self.rows else self._from_whole(parts):
                yield batch.pop()

    def _from_rows(self, parts: Iterator[Part], rows: _OwnRows) -> list[Any]:
        """Nothing, at the end."""
        feeding, part, indices, failure = self.feeding, None, [], None
        with (
            contextlib.nullcontext()
            if self.loader.num_workers
            else draws_of_shard(feeding.mesh, feeding.apart, False)
        ):
            try:
                if (part := next(parts, None)) is not None:
                    indices = rows.issued.popleft()
            except Exception as error:
                failure = error
        alike = (
            "Give every rank the same dataset and the same sampler, seeded alike: the loader divides each "
            "batch itself."
        )
        by_rows = "With pad=, the collate function must treat each sample alone. Leave pad= out."
        self._require_alike(
            [str((zlib.crc32(repr(indices).encode()), part is None)), str(part and part.is_collated)],
            failure,
            alike,
            by_rows,
        )
        if part is None:
            return []
        with contextlib.nullcontext() if part.is_collated else self._first_ranks_draws():
            return [whole_batch(part, len(indices), self.collate, feeding)]

    def _from_whole(self, batches: Iterator[Any]) -> list[Any]:
        """Rows that have no index cannot be skipped, so every rank reads them all."""
        found, failure = [], None
        with self._first_ranks_draws():
            try:
                found = list(itertools.islice(batches, 1))
            except Exception as error:
                failure = error
        self._require_alike(
            [str(len(found)), *map(ops.fingerprint, leaves_in(Tensor, found))],
            failure,
            "Give every rank the whole dataset, in one order: the loader divides each batch itself.",
        )
        return [cut_batch(batch, self.loader.batch_size or 1, self.feeding) for batch in found]

    def _require_alike(self, facts: list[str], failure: Exception | None, *remedies: str) -> None:
        """The last remedy serves all further facts."""
        k = ops.first_difference([str(failure is not None), *facts], self.feeding.mesh)
        if failure:
            raise failure
        if k == 0:
            raise InputError("the data loader failed on another rank. See that rank's error.")
        if k > 0:
            raise InputError(f"the ranks' data loaders give different batches. {remedies[:k][-1]}")

    @contextlib.contextmanager
    def _first_ranks_draws(self) -> Iterator[None]:
        ops.enter_shared_random(self.feeding.mesh, True)
        try:
            yield
        finally:
            ops.leave_shared_random()


def _seed_worker(coordinate: int, then: Callable[[int], None] | None, worker: int) -> None:
    """The ranks begin with one seed. Those that read other rows must augment them in other ways."""
    if coordinate:
        seed = (torch.initial_seed() + coordinate * 0x9E3779B97F4A7C15) % 2**63
        torch.default_generator.manual_seed(seed)
        host_draws.seed(seed)
    if then:
        then(worker)
