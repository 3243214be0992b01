"""`shardwright replay`, on files as users have them."""

import gzip
import io
import json
import os
import pickle
import random
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from shardwright_cli.messages import Refusal
from shardwright_cli.snapshot import as_trace

COMMAND = os.environ.get("SHARDWRIGHT_COMMAND", str(Path(sys.executable).with_name("shardwright")))
MIB = 2**20
TRACE = """# two streams
version 1
alloc 1 104857600 0
record_stream 1 1
mark 7 1
free 1
alloc 2 209715200 0
wait 0 7
done 7
sync
step
"""


def replay(data, *options):
    command = [COMMAND, "replay", "-", *options]
    return subprocess.run(command, input=data, capture_output=True, timeout=60)


def devices(data, *options):
    result = replay(data, "--json", *options)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["version"] == 1
    return report["devices"]


def refusal(data, *options):
    result = replay(data, *options)
    assert (result.returncode, result.stdout) == (2, b"")
    return result.stderr.decode()


def event(action, address, mebibytes, stream=0):
    frames = [{"filename": "train.py", "line": 3, "name": "step"}]
    return {"action": action, "addr": address, "size": mebibytes * MIB, "stream": stream, "frames": frames}


def segment(address, mebibytes, state, device=0):
    blocks = [{"size": mebibytes * MIB, "requested_size": mebibytes * MIB, "state": state, "frames": []}]
    return {
        "device": device,
        "address": address,
        "total_size": mebibytes * MIB,
        "stream": 0,
        "blocks": blocks,
    }


def snapshot():
    """64 MiB that predate the history, and 128 MiB that were allocated twice, the first freed late."""
    weights, first, second = 2**47, 2**46, 2**45
    events = [
        event("segment_alloc", first, 128),
        event("alloc", first, 128),
        event("free_requested", first, 128),
        event("segment_alloc", second, 128),
        event("alloc", second, 128),
        event("free_completed", first, 128),
        {"action": "oom", "device_free": 0, "size": 2**60, "stream": 0},
    ]
    segments = [
        segment(weights, 64, "active_allocated"),
        segment(first, 128, "inactive"),
        segment(second, 128, "active_allocated"),
    ]
    return {"segments": segments, "device_traces": [events, []], "allocator_settings": {"threshold": 0.5}}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_snapshot_gives_the_memory_needed(protocol):
    (device,) = devices(pickle.dumps(snapshot(), protocol))
    assert device["peak_live_bytes"] == 192 * MIB
    assert device["recorded_peak_reserved_bytes"] == device["peak_reserved_bytes"] == 320 * MIB
    assert device["stream_waits"] == 0


def test_options_and_capacity_apply():
    data = pickle.dumps(snapshot())
    (waiting,) = devices(data, "--options", "stream_waits=true")
    assert (waiting["peak_reserved_bytes"], waiting["stream_waits"]) == (192 * MIB, 1)
    assert devices(data, "--capacity=192MiB")[0]["fits"]
    result = replay(data, "--capacity", "190 MiB")
    assert result.returncode == 1
    assert b"does not fit in 190 MiB" in result.stdout


@pytest.mark.parametrize(
    "shape",
    [
        {"seed": 2, "layers": 8, "width": 1024, "experts": 8, "streams": 3},
        {"seed": 1, "layers": 6, "width": 768, "experts": 16},
    ],
)
def test_expert_parallel_training_fits_in_a_hundredth_more_than_its_live_peak(shape):
    workloads = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/allocator/workloads.py"))
    (device,) = devices(workloads["expert_parallel"](steps=3, **shape).encode())
    assert device["least_capacity_bytes"] <= 1.01 * device["peak_live_bytes"]
    assert device["host_syncs"] == device["stream_waits"] == 0


def test_each_device_is_reported_or_one_is_chosen():
    data = pickle.dumps([segment(2**40, 2, "active_allocated"), segment(2**41, 4, "active_allocated", 3)])
    assert [(device["device"], device["has_history"]) for device in devices(data)] == [(0, False), (3, False)]
    assert [device["peak_live_bytes"] for device in devices(data, "--device", "3")] == [4 * MIB]
    assert "choose from 0, 3" in refusal(data, "--device", "1")
    assert b"_record_memory_history" in replay(data).stdout


def test_a_history_that_lost_its_start_keeps_its_later_peak():
    random_ = random.Random(0)
    for _ in range(20):
        live, events, totals = {}, [], []
        for address in range(2**40, 2**40 + 60 * 2**30, 2**30):
            live[address] = random_.randint(1, 500)
            added = [event("alloc", address, live[address], random_.randrange(3))]
            totals.append(sum(live.values()))
            if random_.random() < 0.7:
                freed = random_.choice(list(live))
                size = live.pop(freed)
                added += [event("free_requested", freed, size), event("free_completed", freed, size)]
            events.append(added)
        start = random_.randrange(60)
        segments = [segment(address, size, "active_allocated") for address, size in live.items()]
        data = {"segments": segments, "device_traces": [[item for added in events[start:] for item in added]]}
        assert devices(pickle.dumps(data))[0]["peak_live_bytes"] == max(totals[start:]) * MIB


@pytest.mark.parametrize("protocol", [2, 5])
def test_code_in_a_snapshot_is_not_run(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert "nothing was run" in refusal(pickle.dumps({**snapshot(), "extra": MakesAFolder()}, protocol))
    assert not list(tmp_path.iterdir())


def test_a_damaged_snapshot_is_read_or_refused_in_little_memory(tmp_path):
    """In a process of its own, since the reader limits the memory of the process that it runs in."""
    data, random_ = pickle.dumps(snapshot()), random.Random(1)
    damaged = [bytearray(data) for _ in range(1000)]
    for sample in damaged:
        sample[random_.randrange(1, len(data))] = random_.randrange(256)
    cut_short = [data[:length] for length in range(1, len(data))]
    command = [sys.executable, __file__]
    done = subprocess.run(command, input=pickle.dumps(damaged + cut_short), capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert "read" in outcomes[: len(damaged)]
    assert all("ends early" in outcome for outcome in outcomes[len(damaged) :])


def test_a_snapshot_is_read_from_its_path(tmp_path):
    (path := tmp_path / "my run.pickle").write_bytes(pickle.dumps(snapshot()))
    report = subprocess.check_output([COMMAND, "replay", path], stdin=subprocess.DEVNULL, timeout=60)
    assert report == replay(path.read_bytes()).stdout and b"192 MiB" in report


def test_a_private_pool_lends_no_memory():
    events = [event(action, 2**40, 64) for action in ("alloc", "free_requested", "free_completed")]
    later = segment(2**41, 64, "active_allocated")
    data = {"segments": [later], "device_traces": [[*events, event("alloc", 2**41, 64)]]}
    assert devices(pickle.dumps(data))[0]["peak_reserved_bytes"] == 64 * MIB
    later["segment_pool_id"] = (0, 5)
    assert devices(pickle.dumps(data))[0]["peak_reserved_bytes"] == 128 * MIB


@pytest.mark.parametrize("size", ["75GB", "75 GiB", "75g", str(75 * 2**30)])
def test_a_size_means_what_it_does_to_the_planner(size):
    assert b"It fits in 75 GiB." in replay(TRACE.encode(), "--capacity", size).stdout


@pytest.mark.parametrize(
    "data",
    [
        TRACE.replace("\n", "\r\n").encode("utf-8-sig"),
        TRACE.replace("\n", "\r").encode(),
        TRACE.encode("utf-16"),
        TRACE.upper().replace(" ", " \t").rstrip().encode(),
    ],
    ids=["bom-crlf", "cr", "utf-16", "capitals"],
)
def test_a_trace_reads_alike_however_it_was_saved(data):
    assert devices(data) == devices(TRACE.encode())
    assert devices(data)[0]["peak_live_bytes"] == 200 * MIB


REFUSED = {
    "the file is empty": b"",
    "gzip -dc": gzip.compress(TRACE.encode(), mtime=0),
    "JSON or HTML": b'{"traceEvents": []}',
    "'segments' is missing": pickle.dumps({"weights": [1, 2]}),
    "holds no allocation": pickle.dumps({"segments": [], "device_traces": [[]]}),
    "nested more than 1000": b"\x80\x04" + b"]" * 1001 + b"a" * 1000 + b".",
    "more memory than its size explains": b"\x80\x04\x8e" + (2**33).to_bytes(8, "little"),
    "protocol 2 to 5": b"\x80\x06].",
    "-: more than 4 TiB": pickle.dumps([segment(n << 50, 2**22, "active_allocated") for n in range(9999)]),
    "cannot be decoded": TRACE.encode("utf-16")[:-1],
    "device 1 appears twice": b"device 1\nalloc 1 5 0\ndevice 1",
    "line 2: block 2 does not exist": b"alloc 1 5 0\nfree 2",
    "line 1: expected a size in bytes": b"alloc 1 1e9 0",
    "limit of a replay": b"alloc 1 99999999999999999 0",
    "more than 1024 streams": b"alloc 1 5 4096",
    "longer than 4096": b"a" * 100_000,
    "only version 1": b"version 2",
    "unknown operation '\\x1b[2j'": b"\x1b[2J",
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_names_its_cause(message):
    assert message in refusal(REFUSED[message])


def test_a_bad_option_names_its_remedy():
    assert "--capacity is 'lots'; give a number" in refusal(b"", "--capacity", "lots")
    assert "shardwright replay --help" in refusal(b"", "--fast")


def outcome_of(data):
    try:
        list(as_trace(io.BytesIO(data[1:])))
    except Refusal as error:
        return str(error)
    return "read"


if __name__ == "__main__":
    print(json.dumps([outcome_of(data) for data in pickle.load(sys.stdin.buffer)]))
