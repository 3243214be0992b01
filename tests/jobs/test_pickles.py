"""Opening a checkpoint runs none of its code, and still gives back what programs store."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import io
import os
import pickle
import random
import uuid
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardwright as sw
from shardwright._checkpoint.pickles import Reader

numpy = pytest.importorskip("numpy")
calls = []


class Phase(enum.Enum):
    WARM = 1


@dataclasses.dataclass
class Settings:
    @dataclasses.dataclass(frozen=True, slots=True)
    class Part:
        size: int

    part: Part
    phase: Phase = Phase.WARM


Point = collections.namedtuple("Point", "x y")


class Plain:
    def __init__(self, size):
        calls.append(size)
        self.size = size


class Active:
    def __getstate__(self):
        return {"size": 3}

    def __setstate__(self, state):
        calls.append(state)
        vars(self).update(state)


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_data_and_records_open_with_nothing_but_placeholders(tmp_path):
    equal = {
        "arguments": argparse.Namespace(rate=0.1, out=Path("a/b"), dtype=torch.bfloat16),
        "settings": Settings(Settings.Part(4)),
        "point": Point(1, {2j, b"x", frozenset({3})}),
        "recent": collections.deque([collections.defaultdict(list, a=[range(3)])], 5),
        "when": (datetime.datetime.now(datetime.timezone.utc), decimal.Decimal("1.5"), uuid.uuid4()),
        "by_phase": {Phase.WARM: 1, Point(1, 2): 2},
        "best": numpy.float32(0.5),
        "version": torch.__version__,
    }
    arrays = {
        "state": numpy.random.get_state(),
        "table": numpy.array([(1, "a", None)], "i4,U2,O"),
        "days": numpy.array(["2020-01-01"], "M8[D]"),
    }
    chances = {
        "new": numpy.random.default_rng(1),
        "old": numpy.random.RandomState(2),
        "own": random.Random(3),
    }
    saved = equal | arrays | chances | {"plain": Plain(7), "sparse": torch.eye(2).to_sparse()}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*shardwright")
        sw.save(saved, tmp_path)
    calls.clear()
    sw.load(state := dict.fromkeys(saved), tmp_path)
    assert {key: state[key] for key in equal} == equal
    numpy.testing.assert_equal({key: state[key] for key in arrays}, arrays)
    assert all(state[key].random() == chance.random() for key, chance in chances.items())
    assert (type(state["plain"]), state["plain"].size, calls) == (Plain, 7, [])
    assert state["sparse"].to_dense().equal(torch.eye(2))


def test_a_class_with_behaviour_opens_once_the_program_names_it(tmp_path):
    with pytest.warns(UserWarning, match=r"x will open only if .*add_safe_globals\(\[\S*Active\]"):
        sw.save({"x": Active(), "step": 1}, tmp_path)
    calls.clear()
    with pytest.raises(sw.CheckpointError, match=r"x in .* needs \S*Active, .*add_safe_globals"):
        sw.load(state := {"x": None, "step": 0}, tmp_path)
    assert (state, calls) == ({"x": None, "step": 0}, [])
    with torch.serialization.safe_globals([Active]):
        sw.load(state, tmp_path)
    sw.load(held := {"x": Active()}, tmp_path)
    assert state["x"].size == held["x"].size == 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("write", [sw.save, lambda state, path: dcp.save(state, checkpoint_id=path)])
def test_no_value_calls_anything(tmp_path, write):
    marker = tmp_path / "ran"
    for k, value in enumerate(
        (
            Call(os.mkdir, (str(marker),)),
            Call(Plain, (1,)),
            marker.touch,
            Plain,
            Call(numpy.ndarray, ((1,), "u1", b"a")),
        )
    ):
        write({"x": value}, tmp_path / str(k))
        calls.clear()
        with pytest.raises(sw.CheckpointError, match="could run code"):
            sw.load({"x": None}, tmp_path / str(k))
        assert not marker.exists() and not calls


def test_a_pickle_cannot_change_a_class_or_forge_a_dtype():
    change = b"\x80\x02cfractions\nFraction\nN}X\x01\x00\x00\x00xK\x01s\x86b."
    forged = Call(numpy.dtype, ("O8", False, True), (3, "|", None, None, None, -1, -1, 0))
    for data in (change, pickle.dumps(forged)):
        with pytest.raises((pickle.UnpicklingError, TypeError)):
            Reader().loads(data)


@pytest.mark.filterwarnings("ignore")
def test_metadata_and_blocks_call_nothing_and_stay_in_their_folder(tmp_path):
    folder, marker = tmp_path / "run", tmp_path / "ran"
    dcp.save({"x": torch.ones(2)}, checkpoint_id=folder)
    metadata = dcp.FileSystemReader(folder).read_metadata()
    (place,) = metadata.storage_data.values()

    def refused(value, cause):
        (folder / ".metadata").write_bytes(pickle.dumps(value))
        assert sw.has_checkpoint(folder)
        with pytest.raises(sw.CheckpointError, match=cause):
            sw.load(state := {"x": torch.zeros(2)}, folder)
        assert not marker.exists() and not state["x"].any()

    refused(Call(os.mkdir, (str(marker),)), "could run code")
    for block, cause in ((Call(os.mkdir, (str(marker),)), "could run code"), (torch.ones(3), "does not fit")):
        torch.save(block, buffer := io.BytesIO())
        place.length = (folder / place.relative_path).write_bytes(buffer.getvalue())
        refused(metadata, cause)
    for place.relative_path in ("../x", str(tmp_path / "x")):
        refused(metadata, "outside its folder")
