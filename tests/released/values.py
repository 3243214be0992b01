"""How files/values.zip was written: by release 0.1.0, with `python -m released.values` in tests/."""

import argparse
import dataclasses
import random
import shutil
import tempfile
from pathlib import Path

import numpy
from released.subjects import FILES, layer


@dataclasses.dataclass
class Progress:
    epoch: int
    seen: set


def values():
    return {
        "arguments": argparse.Namespace(rate=0.1, out=Path("runs/a")),
        "progress": Progress(2, {1, 5}),
        "numpy": numpy.random.RandomState(3).get_state(),
        "python": random.Random(4).getstate(),
    }


if __name__ == "__main__":
    from released import values as named  # Pickles must not name a class by __main__.

    import shardwright as sw

    with tempfile.TemporaryDirectory() as folder:
        sw.save(named.values(), f"{folder}/run")
        sw.save_pretrained(layer(), f"{folder}/export", max_file_bytes=60)
        shutil.make_archive(str(FILES / "values"), "zip", folder)
