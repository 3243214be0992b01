"""Tensors that wait in a temporary file, so that the device holds only what is in use."""

import hashlib
import tempfile
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.ops import ops
from ..._core.placements import Placements
from ..._core.tensors import full, is_sharded, local

CHUNK_BYTES = 2**24
#: Each rank keeps this much of whole tensors, which spares a small model most collectives.
WHOLE_BYTES = 2**26


class Kept(NamedTuple):
    """A tensor, of which this rank's piece is on a shelf."""

    shelf: "Shelf"
    digest: bytes  #: of the piece
    piece: torch.Size
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    tracked: bool  #: whether it took a gradient
    mesh: str | None = None  #: None for a plain tensor
    placements: str = ""
    #: What Ranks.survey adds: a digest of all ranks' pieces, and whether their copies and shapes agree.
    identity: bytes = b""
    replicas_agree: bool = True
    shapes_agree: bool = True

    @property
    def is_pending(self) -> bool:
        return self.mesh is not None and Placements.parse(self.placements).has_pending

    def whole(self, absolute: bool = False) -> Tensor:
        """Every rank must call this. `absolute` gives the size of the terms that a pending sum adds up."""
        key = self.identity, self.placements, self.shape, self.dtype, absolute
        if known := self.shelf.wholes.get(key):
            return known.whole()
        piece = torch.empty(self.piece, dtype=self.dtype, device=self.device)
        self.shelf.read(self.digest, piece)
        piece = piece.abs() if absolute else piece
        if self.mesh is None or Placements.parse(self.placements).is_whole:
            return piece
        whole = full(ops.from_local(piece, self.mesh, self.placements, self.shape))
        if self.identity and self.shelf.takes_whole(whole):
            self.shelf.wholes[key] = self.shelf.keep(whole)
        return whole


def bytes_of(tensor: Tensor) -> Tensor:
    """A view, if the tensor is contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


class Shelf:
    """Equal contents are stored once, as a tensor crosses many modules' borders unchanged."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.end = 0
        self.offsets: dict[bytes, int] = {}
        self.wholes: dict[object, Kept] = {}
        self.whole_bytes = 0
        #: A full disk is one rank's trouble, which waits here until all can raise.
        self.failure = ""

    def __enter__(self) -> "Shelf":
        return self

    def __exit__(self, *_: object) -> None:
        self.file.raw.close()  # Closing the buffer would try again to write to a full disk.

    def takes_whole(self, tensor: Tensor) -> bool:
        """Whether there is room for it. Ranks that ask the same get the same answer."""
        fits = self.whole_bytes + tensor.nbytes <= WHOLE_BYTES
        self.whole_bytes += tensor.nbytes * fits
        return fits

    def keep(self, tensor: Tensor) -> Kept:
        """A pending sum stays pending, both here and in `tensor`."""
        tracked, tensor = tensor.requires_grad, tensor.detach()
        if not is_sharded(tensor):
            tensor = tensor.to_dense()
            return Kept(
                self, self.write(tensor), tensor.shape, tensor.shape, tensor.dtype, tensor.device, tracked
            )
        # Handing out the tensor's own piece would bind its memory for the rest of the step.
        copy = tensor.clone()
        piece = local(copy)
        form = piece.shape, copy.shape, copy.dtype, piece.device
        return Kept(self, self.write(piece), *form, tracked, ops.mesh_of(copy), ops.placements(copy))

    def write(self, tensor: Tensor) -> bytes:
        digest = hashlib.sha256()
        try:
            self.file.seek(self.end)
            for part in bytes_of(tensor).split(CHUNK_BYTES) if tensor.numel() else ():
                torch.frombuffer(buffer := bytearray(len(part)), dtype=torch.uint8).copy_(part)
                digest.update(buffer)
                self.file.write(buffer)
            self.file.flush()
        except OSError as error:
            self.failure = error.strerror or str(error)
        if digest.digest() not in self.offsets:
            self.offsets[digest.digest()] = self.end
            self.end += tensor.nbytes
        return digest.digest()

    def read(self, digest: bytes, tensor: Tensor) -> None:
        if self.failure or not tensor.numel():
            tensor.zero_()
            return
        self.file.seek(self.offsets[digest])
        for part in bytes_of(tensor).split(CHUNK_BYTES):
            self.file.readinto(buffer := bytearray(len(part)))
            part.copy_(torch.frombuffer(buffer, dtype=torch.uint8))
