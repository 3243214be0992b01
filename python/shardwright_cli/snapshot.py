"""Turns a file from torch.cuda.memory._dump_snapshot into the text trace that `shardwright replay` reads.

A snapshot holds the blocks as they were at the dump, and the latest events before it. What was live before
the first event is worked out backwards.
"""

import bisect
import gc
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple

from .messages import Refusal, say
from .plain_pickle import load_plain

MOST_DEVICES = 128
MOST_BYTES = 4 * 2**40
# A pickle can repeat a list at two bytes a time, so the file's size is no bound on the work.
MOST_RECORDS = 50_000_000

Pool = tuple[int, int]
DEFAULT_POOL = (0, 0)
ACTIONS = {
    "alloc": "alloc",
    "free_requested": "free",
    "free_completed": "done",
    "segment_alloc": "reserve",
    "segment_map": "reserve",
    "segment_free": "release",
    "segment_unmap": "release",
}


class Record(NamedTuple):
    action: str
    address: int
    size: int
    stream: int
    pool: Pool | None


@dataclass
class Recording:
    """Of one device."""

    events: list[Record] = field(default_factory=list)
    live_at_end: dict[int, Record] = field(default_factory=dict)
    private_segments: list[tuple[int, int, Pool]] = field(default_factory=list)  # start, end and pool
    reserved_at_end: int = 0


def _malformed(key: str, expected: str) -> Refusal:
    return Refusal(
        f"this pickle is no memory snapshot: {key!r} is missing or is not {expected}; "
        "pass the file that torch.cuda.memory._dump_snapshot wrote"
    )


def _integer(entry: Any, key: str, default: int | None = None) -> int:
    value = entry.get(key, default) if isinstance(entry, dict) else None
    if not isinstance(value, int):
        raise _malformed(key, "an integer")
    return value % 2**64  # some releases store addresses with a sign


def _size(entry: Any, key: str, default: int | None = None) -> int:
    if (size := _integer(entry, key, default)) > MOST_BYTES:
        raise _malformed(key, "a size of at most 4 TiB")
    return size


def _text(entry: Any, key: str) -> str:
    if not (isinstance(entry, dict) and isinstance(text := entry.get(key), str)):
        raise _malformed(key, "text")
    return text


def _pool(entry: dict[str, Any], key: str) -> Pool | None:
    match entry.get(key):
        case [int(first), int(second)]:
            return first, second
    return None


class _Reader:
    def __init__(self, snapshot: Any) -> None:
        self.recordings: defaultdict[int, Recording] = defaultdict(Recording)
        self._records = 0
        if not isinstance(snapshot, dict):
            snapshot = {"segments": snapshot}  # what torch.cuda.memory_snapshot() returns
        for segment in self._counted(snapshot.get("segments"), "segments"):
            self._segment(segment)
        for device, trace in enumerate(self._counted(snapshot.get("device_traces", []), "device_traces")):
            for event in self._counted(trace, "device_traces"):
                if action := ACTIONS.get(_text(event, "action")):
                    facts = _integer(event, "addr"), _size(event, "size"), _integer(event, "stream", 0)
                    self._recording(device).events.append(Record(action, *facts, _pool(event, "pool_id")))

    def _counted(self, items: Any, key: str) -> list[Any] | tuple[Any, ...]:
        if not isinstance(items, list | tuple):
            raise _malformed(key, "a list")
        self._records += len(items)
        if self._records > MOST_RECORDS:
            raise Refusal(f"more than {MOST_RECORDS} events and blocks; record with a lower max_entries")
        return items

    def _recording(self, device: int) -> Recording:
        if device >= MOST_DEVICES:
            raise _malformed("device", f"below {MOST_DEVICES}")
        return self.recordings[device]

    def _segment(self, segment: Any) -> None:
        address, total = _integer(segment, "address"), _size(segment, "total_size")
        recording = self._recording(_integer(segment, "device", 0))
        stream, pool = _integer(segment, "stream", 0), _pool(segment, "segment_pool_id") or DEFAULT_POOL
        recording.reserved_at_end += total
        if pool != DEFAULT_POOL:
            recording.private_segments.append((address, address + total, pool))
        for block in self._counted(segment.get("blocks"), "blocks"):
            size = _size(block, "size")
            if _text(block, "state") == "active_allocated":
                requested = _size(block, "requested_size", size)
                recording.live_at_end.setdefault(address, Record("alloc", address, requested, stream, pool))
            address += size


def _unwind(recording: Recording) -> tuple[list[Record], int]:
    """The blocks that were live before the first event, and the peak of reserved bytes."""
    live = dict(recording.live_at_end)
    reserved = peak = recording.reserved_at_end
    for event in reversed(recording.events):
        if event.action == "alloc":
            live.pop(event.address, None)
        elif event.action == "free":
            live[event.address] = event._replace(action="alloc")
        elif event.action == "reserve":
            reserved = max(0, reserved - event.size)
        elif event.action == "release":
            reserved += event.size
            peak = max(peak, reserved)
    return [live[address] for address in sorted(live)], peak


def _lines(recording: Recording) -> Iterator[str]:
    # Either kind of free can be left out of a recording, with skip_actions.
    actions = {event.action for event in recording.events}
    if "free" not in actions:
        recording.events = [e._replace(action="free") if e.action == "done" else e for e in recording.events]
    shows_delays = {"free", "done"} <= actions
    live_at_start, peak_reserved = _unwind(recording)
    yield f"reserved {peak_reserved}\n" + ("" if "alloc" in actions else "no_history\n")

    segments = sorted(recording.private_segments)
    streams: dict[tuple[int, bool], int] = {}
    pools = {DEFAULT_POOL: 0}
    live: set[int] = set()
    pending: set[int] = set()
    events = live_at_start + recording.events
    for position, (action, address, size, stream, pool) in enumerate(events, 1):
        if action in ("alloc", "free") and address in live:
            completes = [(e.action, e.address) for e in events[position : position + 1]] == [
                ("done", address)
            ]
            if action == "free" and shows_delays and not completes:
                # A snapshot does not say which stream delayed a free, so each gets an imaginary partner.
                partner = streams.setdefault((stream, True), len(streams))
                yield f"record_stream {address} {partner}\nmark {address} {partner}\n"
                pending.add(address)
            yield f"free {address}\n"
            live.remove(address)
        if action == "alloc":
            if pool is None:
                below = bisect.bisect_right(segments, address, key=lambda segment: segment[0])
                pool = segments[below - 1][2] if below and address < segments[below - 1][1] else DEFAULT_POOL
            owner = streams.setdefault((stream, False), len(streams))
            yield f"alloc {address} {size} {owner} {pools.setdefault(pool, len(pools))}\n"
            live.add(address)
        elif action == "done" and address in pending:
            yield f"done {address}\n"
            pending.remove(address)


def as_trace(file: BinaryIO) -> Iterator[str]:
    """`file` is past the pickle's first byte, by which the caller has recognized it."""
    recordings = _Reader(load_plain(file)).recordings
    if not any(
        record.size and record.action in ("alloc", "free", "done")
        for recording in recordings.values()
        for records in (recording.live_at_end.values(), recording.events)
        for record in records
    ):
        raise Refusal(
            "the snapshot holds no allocation; call torch.cuda.memory._record_memory_history() before the "
            "steps, and dump the snapshot after them"
        )
    for device, recording in recordings.items():
        yield f"device {device}\n"
        yield from _lines(recording)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    gc.disable()  # Nothing here makes a cycle, and the collector would visit millions of events many times.
    try:
        with open(sys.stdout.fileno(), "w", closefd=False) as trace:  # buffered even under PYTHONUNBUFFERED
            trace.writelines(as_trace(sys.stdin.buffer))
    except Refusal as refusal:
        say(f"shardwright: {sys.argv[1]}: {refusal}")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
