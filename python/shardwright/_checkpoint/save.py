"""sw.save. stored.py describes what it writes."""

import base64
import hashlib
import io
import json
import math
import os
import pickle
import warnings
import zlib
from collections.abc import Container, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat.dcp import Offsets, chunk
from .._compat.torch_private import storage_info
from .._core.errors import cause_of
from .._core.job import CheckpointError, Job, durable_file, progress, refusal, some, sync_folder
from .._core.ops import ops
from .._core.tensors import is_sharded
from . import background as saving
from . import replicas, tree
from .holdings import Holdings, Notes, Offer, unsaveable
from .seals import sealed
from .state import State, is_dense
from .stored import MANIFEST, METADATA, PER_RANK, VERSION, Saves

DCP_VERSION = "1.0.0"
#: A state whose replicas are far apart goes to a folder with this suffix, with each rank's in this entry.
RESCUED, RESCUED_REPLICAS = ".diverged", "diverged_replicas"


class Item(NamedTuple):
    key: str  #: in the state
    stored_key: str
    offsets: Offsets | None
    size: int


def save(
    state: Mapping[str, Any],
    path: str | os.PathLike[str],
    *,
    group: dist.ProcessGroup | None = None,
    background: bool = False,
) -> Future[None] | None:
    """Writes a checkpoint in the format of `torch.distributed.checkpoint`. Every rank must call this.

    Each rank writes its own shards, and replicas are written once. The save is atomic: the checkpoint that
    the folder held stays whole until the new one is, even if this job is killed or another saves there too.

    Args:
        state: A dict such as `{"model": model, "optimizer": optimizer, "step": 10}`. It may hold, at any
            depth, objects with a `state_dict`, generators, tensors and other values that pickle. With
            `torch.default_generator` goes the current GPU's.
        path: A folder that all ranks see. It is made if need be.
        group: The process group whose ranks take part. By default, all ranks do.
        background: Only copy this rank's shards to host memory, and write them from another thread. The next
            save or load, and the end of the job, wait for that thread and raise its error.

    Returns:
        With `background`, a future whose `result()` waits until the checkpoint is whole.

    Raises:
        CheckpointError: On every rank, if a value cannot be saved, replicas are far apart, or a file
            cannot be written. A state whose replicas are far apart is first saved to `<path>.diverged`.
    """
    job, folder = saving.job_after_saves("sw.save", group), Path(path).expanduser()
    with job.together():
        opened = State(state)
    for value in filter(is_dense, opened.values.values()):
        ops.settle(value)
        ops.local(value)  # A view that reads from a copy may have to fetch it again, which is a collective.
    with job.together():
        held = Holdings(opened)
        if background:
            held.copy_to_host()
    if not background:
        _save(job, held, folder)
        return None
    twin, folder = saving.twin_group(group), folder.absolute()
    return saving.start(lambda: _save(Job("sw.save", twin), held, folder), group)


def _save(job: Job, held: Holdings, folder: Path) -> None:
    offered = _offered(job, held)
    if offered.far:
        raise replicas.refusal_of(
            offered.far, f"sw.save left {folder} as it was", _rescue(job, offered, folder)
        )
    notes = _store(job, offered, folder)
    replicas.warn("sw.save", offered.drift)
    if needs := {key: need for own in notes for key, need in own.needs.items()}:
        warnings.warn(
            f"[shardwright] sw.load runs no code from a checkpoint, so {some(list(needs))} will open only if "
            "the state that it fills holds a value of the same kind, or after "
            f"torch.serialization.add_safe_globals([{some(sorted(set(needs.values())))}]).",
            stacklevel=3,
        )


class Offered(NamedTuple):
    """A state, and what all ranks have of it."""

    held: Holdings
    offers: list[dict[str, Offer]]
    #: The keys of which the first replica is kept, and those of them that differ by more than rounding.
    drift: dict[str, replicas.Difference]
    far: dict[str, replicas.Difference]


def _offered(job: Job, held: Holdings) -> Offered:
    offers = job.each(lambda: _offers(held))
    return Offered(held, offers, *_drift(job, offers, held))


def _store(job: Job, offered: Offered, folder: Path) -> list[Notes]:
    described, shares = _divide(offered.offers, offered.drift)
    notes, saves = job.each(offered.held.notes), Saves(folder)
    with saves.new(job) as name:
        written = job.each(lambda: _write(folder, name, job.rank, shares[job.rank], offered.held))
        job.first(lambda: _commit(saves, name, described, shares, written, notes))
    return notes


def _rescue(job: Job, offered: Offered, folder: Path) -> str:
    """The error will end most jobs, so their work is kept beside the last good checkpoint. Says where."""
    aside, held = Path(os.path.abspath(folder) + RESCUED), offered.held
    own = {key: held.piece(key) for key in offered.far if key in held.forms}
    try:
        with job.together():
            held.include(Holdings(State({RESCUED_REPLICAS: {f"rank{job.rank}": own}})))
        _store(job, _offered(job, held), aside)
    except CheckpointError as error:
        return f"Saving them beside it failed too: {cause_of(error)}"
    return (
        f"The state is saved in {aside}, with the first replicas, and all others under {RESCUED_REPLICAS!r}."
    )


class _Hasher(pickle.Pickler):
    """Equal values pickle alike here: tensors go by content, sets in order, and shared objects are written
    out again."""

    fast = True

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, Tensor) and is_sharded(value):
            raise pickle.PicklingError("it hides a sharded tensor")
        if type(value) in (set, frozenset):
            return " ".join([type(value).__name__, *sorted(map(_digest, value))])
        return ops.fingerprint(value.to_dense()) if isinstance(value, Tensor) else None


def _digest(value: Any) -> str:
    buffer = io.BytesIO()
    _Hasher(buffer).dump(value)
    return hashlib.sha256(buffer.getbuffer()).hexdigest()


def _offers(held: Holdings) -> dict[str, Offer]:
    held.await_copies()
    return {key: form._replace(blocks=_hashes(key, held)) for key, form in held.forms.items()}


def _hashes(key: str, held: Holdings) -> dict[Offsets | None, tuple[Offsets, str]]:
    if held.forms[key].dtype:
        return {at: (tuple(part.shape), ops.fingerprint(part)) for at, part in held.blocks(key).items()}
    try:
        return {None: ((), _digest(held.values[key]))}
    except Exception as error:
        raise unsaveable(key, error) from None


def _of_some_ranks(offers: list[dict[str, Offer]]) -> set[str]:
    """The keys of lists and dicts that have other items on other ranks, such as the files that a loader has
    done. A dict whose tensors are spread over the ranks is not one of them: it is a model in stages."""
    everywhere = set.intersection(*map(set, offers))
    partial = {key: offer for own in offers for key, offer in own.items() if key not in everywhere}
    if not partial:
        return set()
    forms = [{step for offer in own.values() for step in tree.prefixes(offer.path)} for own in offers]
    parted: dict[str, tree.Path] = {}
    for key, offer in partial.items():
        steps = tree.prefixes(offer.path)
        if any(steps[0] in form and key not in own for form, own in zip(forms, offers, strict=True)):
            others = [form for form in forms if steps[0] in form]
            parted[key] = next((p for p in steps if any(p not in form for form in others)), (*offer.path, 0))
    staged = {path[:-1] for key, path in parted.items() if partial[key].dtype and isinstance(path[-1], str)}
    return {key for key, path in parted.items() if not (partial[key].by_layer or path[:-1] in staged)}


def _drift(
    job: Job, offers: list[dict[str, Offer]], held: Holdings
) -> tuple[dict[str, replicas.Difference], dict[str, replicas.Difference]]:
    """The keys whose replicas differ, and those of them that are far apart. Buffers, and tensors of different
    meshes, are taken for replicas only if they are close."""
    homes: dict[str, set[replicas.Home | None]] = {}
    firsts: dict[str, Offer] = {}
    sizes: dict[tuple[str, Offsets | None], Offsets] = {}
    for own in offers:
        for key, offer in own.items():
            alike = offer[:4] == firsts.setdefault(key, offer)[:4] and all(
                sizes.setdefault((key, at), size) == size for at, (size, _) in offer.blocks.items()
            )
            homes.setdefault(key, set()).add(offer.home if alike else None)
    hashes = [
        {(key, at or ()): text for key in own if all(homes[key]) for at, (_, text) in own[key].blocks.items()}
        for own in offers
    ]
    sure = {key for key, (home, *others) in homes.items() if home and home.sure and not others}
    found = replicas.differences(job, hashes, held.blocks)
    drift = {key: difference for key, difference in found.items() if key in sure or difference.is_close}
    return drift, replicas.beyond_rounding(found, sure)


def _divide(
    offers: list[dict[str, Offer]], drifted: Container[str]
) -> tuple[dict[str, Offer], list[list[Item]]]:
    """Gives each block to one of the ranks that have the first one's values: the one with least to write."""
    described: dict[str, Offer] = {}
    shares: list[list[Item]] = [[] for _ in offers]
    loads = [0] * len(offers)
    personal = _of_some_ranks(offers)

    def assign(key: str, stored_key: str, holders: dict[int, Offer], path: tree.Path) -> None:
        first = next(iter(holders.values()))
        owners: dict[Offsets | None, list[int]] = {}
        for rank, offer in holders.items():
            for at in offer.blocks:
                owners.setdefault(at, []).append(rank)
        merged = {at: holders[ranks[0]].blocks[at] for at, ranks in owners.items()}
        described[stored_key] = first._replace(path=path, blocks=merged)
        for at, ranks in owners.items():
            apart = {rank for rank in ranks if holders[rank].blocks[at] != merged[at]}
            if apart and key not in drifted:
                raise refusal(
                    f"ranks {ranks[0]} and {min(apart)} hold different values for the same part of {key}, "
                    "and are no replicas on one mesh. Give them different keys."
                )
            size = math.prod(merged[at][0]) * (first.dtype.itemsize if first.dtype else 1)
            writer = min((rank for rank in ranks if rank not in apart), key=loads.__getitem__)
            loads[writer] += size
            shares[writer].append(Item(key, stored_key, at, size))
        if first.dtype and sum(math.prod(sizes) for sizes, _ in merged.values()) != math.prod(first.shape):
            raise refusal(
                f"the ranks' pieces of {key} do not add up to one tensor. Pass it on every rank of its mesh, "
                "and on those alone."
            )

    for key in dict.fromkeys(key for own in offers for key in own):
        holders = {rank: own[key] for rank, own in enumerate(offers) if key in own}
        first = next(iter(holders.values()))
        if first.path[0] == PER_RANK:
            raise refusal(
                f"the entry {PER_RANK!r} is reserved for values that differ between ranks. Rename it."
            )
        if any(offer.sharded for offer in holders.values()):
            if any(offer[:4] != first[:4] for offer in holders.values()):
                raise refusal(f"{key} has another shape or dtype on some ranks. Give those different keys.")
        elif key not in drifted and (key in personal or any(o[:6] != first[:6] for o in holders.values())):
            for rank, offer in holders.items():
                assign(key, f"{PER_RANK}.{rank}.{key}", {rank: offer}, (PER_RANK, str(rank), *offer.path))
            continue
        assign(key, key, holders, first.path)
    return described, shares


def _data_file(name: str, rank: int) -> str:
    return f"{name}/__{rank}_0.distcp"


def _write(
    folder: Path, name: str, rank: int, items: list[Item], held: Holdings
) -> list[tuple[int, int, int]]:
    """Returns each item's offset, length and CRC-32."""
    if not (folder / name).is_dir():
        raise refusal(
            f"rank {rank} does not see rank 0's {folder}. Give all ranks one folder that they share."
        )
    places = []
    parts: dict[str, dict[Offsets, Tensor]] = {}
    path = folder / _data_file(name, rank)
    try:
        with durable_file(path) as file, progress(f"saving {folder}", sum(i.size for i in items)) as advance:
            for item in items:
                value = held.values[item.key]
                if item.offsets is not None:
                    parts = parts if item.key in parts else {item.key: held.blocks(item.key)}
                    value = parts[item.key][item.offsets].to(
                        "cpu", copy=True, memory_format=torch.contiguous_format
                    )
                torch.save(value, buffer := io.BytesIO())
                data = buffer.getbuffer()
                places.append((file.tell(), len(data), zlib.crc32(data)))
                file.write(data)
                advance(item.size)
    except OSError as error:
        raise refusal(f"cannot write {path}: {error.strerror}. The last checkpoint is still whole.") from None
    return places


def _commit(
    saves: Saves,
    name: str,
    described: dict[str, Offer],
    shares: list[list[Item]],
    written: list[list[tuple[int, int, int]]],
    notes: list[Notes],
) -> None:
    from torch.distributed.checkpoint import metadata as dcp

    kinds: dict[str, Any] = {
        key: dcp.TensorStorageMetadata(
            dcp.TensorProperties(offer.dtype),
            torch.Size(offer.shape),
            [chunk(at or (), sizes) for at, (sizes, _) in offer.blocks.items()],
        )
        if offer.dtype
        else dcp.BytesStorageMetadata()
        for key, offer in described.items()
    }
    places = {
        dcp.MetadataIndex(item.stored_key, item.offsets): storage_info(_data_file(name, rank), offset, length)
        for rank, items in enumerate(shares)
        for item, (offset, length, _) in zip(items, written[rank], strict=True)
    }
    paths = {
        key: tuple(step if isinstance(step, int) else str(step) for step in offer.path)
        for key, offer in described.items()
    }
    names = {
        tree.key_of(offer.path[: depth + 1]): step.name
        for offer in described.values()
        for depth, step in enumerate(offer.path)
        if isinstance(step, tree.Key)
    }
    metadata = pickle.dumps(dcp.Metadata(kinds, paths, places, dcp.StorageMeta(save_id=name), DCP_VERSION))
    manifest = {
        "version": VERSION,
        "ranks": len(shares),
        "opens_objects": True,  # Version 1 requires it.
        "int_keys": sorted(key for key in names if type(names[key]) is int),
        "other_keys": {key: pickle.dumps(names[key]).hex() for key in names if type(names[key]) is not int},
        "metadata_crc32": zlib.crc32(metadata),
        "crc32": {
            _data_file(name, r): {str(offset): crc for offset, _, crc in own} for r, own in enumerate(written)
        },
        "gpu_generators": [own.gpu_generator for own in notes],
        "untied": sorted({key for own in notes for key in own.untied}),
        "metadata": base64.b64encode(metadata).decode(),
    }
    with durable_file(saves.staging(name) / MANIFEST) as file:
        file.write(json.dumps(sealed(manifest), separators=(",", ":")).encode())
    saves.fill(name, metadata)
    sync_folder(saves.staging(name))
    saves.retire_current()
    saves.commit(name, METADATA)
    saves.sweep()
