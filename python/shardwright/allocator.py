"""A replacement for PyTorch's CUDA allocator. Nothing installs it by default."""

import ctypes
import functools
import os
import weakref
from typing import Any, Literal

import torch

from shardwright._core.library import check_torch, installed_file

__all__ = ["install", "library_path"]

_BAD_OPTIONS = 1


def library_path() -> str:
    """The file that exports `shardwright_install_allocator`."""
    try:
        return str(installed_file("libshardwright_allocator.so"))
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{error}. The allocator is built only with a CUDA build of torch and a matching CUDA toolkit."
        ) from None


def install(mode: Literal["caching", "async"] = "caching", **options: bool | int | float | str) -> None:
    """Replaces PyTorch's CUDA allocator in this process. Call it before the first use of CUDA.

    By default a stream waits for another only once memory has run out. `stream_waits=True`, or a `throttle`
    below 1, saves memory by waiting sooner, which can put compute behind a pending send.

    Args:
        mode: `"caching"` keeps freed blocks for reuse; `"async"` uses CUDA's stream-ordered pools.
        **options: For caching mode `stream_waits`, `stitch` and `virtual_memory`; for async mode
            `auto_free_on_launch`, `throttle`, `release_threshold` and `ipc`. See docs/reference/allocator.md.

    Raises:
        ValueError: For a bad mode or option. Nothing changes.
        RuntimeError: If CUDA has started, unless the call repeats the one in force. Nothing changes.
    """
    items = [str(mode), *(f"{name}={value}" for name, value in options.items())]
    for item in items:
        if "," in item or "\0" in item:
            raise ValueError(
                f"[shardwright.allocator] {item!r} is not one setting; pass each option as a keyword argument"
            )
    _install(",".join(items).encode())


@functools.cache
def _library() -> ctypes.CDLL:
    check_torch()
    library = ctypes.CDLL(library_path())
    library.shardwright_try_install_allocator.argtypes = [ctypes.c_char_p]
    library.shardwright_allocator_error.restype = ctypes.c_char_p
    library.shardwright_allocator_latest_capture.restype = ctypes.c_uint64
    library.shardwright_allocator_unfreed.argtypes = [ctypes.c_uint64]
    library.shardwright_allocator_unfreed.restype = ctypes.c_uint64
    return library


def _install(settings: bytes | None) -> None:
    library = _library()
    if status := library.shardwright_try_install_allocator(settings):
        message = library.shardwright_allocator_error().decode(errors="replace")
        raise ValueError(message) if status == _BAD_OPTIONS else RuntimeError(message)
    if library.shardwright_allocator_checks_launches():
        _check_launches(torch.cuda.CUDAGraph)


@functools.cache
def _check_launches(graph_type: Any) -> None:
    """Enforces auto_free_on_launch=False. PyTorch always has CUDA free, and gives an allocator no say."""
    captures: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
    launched: weakref.WeakSet[Any] = weakref.WeakSet()
    capture_begin, replay = graph_type.capture_begin, graph_type.replay

    @functools.wraps(capture_begin)
    def noting_capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        capture_begin(graph, *args, **kwargs)
        captures[graph] = _library().shardwright_allocator_latest_capture()
        launched.discard(graph)

    @functools.wraps(replay)
    def checking_replay(graph: Any) -> None:
        if graph in launched and (
            unfreed := _library().shardwright_allocator_unfreed(captures.get(graph, 0))
        ):
            raise RuntimeError(
                f"[shardwright.allocator] this graph leaves {unfreed} allocation(s) unfreed, and with "
                "auto_free_on_launch=False it cannot be launched again. Delete its tensors before the "
                "capture ends, copying results into tensors made before it, or set auto_free_on_launch=True."
            )
        replay(graph)
        launched.add(graph)

    graph_type.capture_begin, graph_type.replay = noting_capture_begin, checking_replay


if os.environ.get("SHARDWRIGHT_ALLOCATOR", "").strip():
    _install(None)
