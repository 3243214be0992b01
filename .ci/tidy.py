"""Runs clang-tidy on all C++ sources of a build folder.

Parsing PyTorch's headers takes most of the time, so the files of a target are checked as one
translation unit.
"""

import collections
import concurrent.futures
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# GCC's precompiled header and a few of its flags mean nothing to Clang, nor do levels to its checks.
DROPPED = re.compile(r" (-include \S*cmake_pch\S*|-Winvalid-pch|-fno-semantic-interposition|-O\d|-[oc] \S+)")


def sources(path: Path) -> list[Path]:
    """A unity file of CMake's stands for the files that it includes."""
    if path.parent.name == "Unity":
        return [Path(name) for name in re.findall(r'#include "(.+)"', path.read_text())]
    return [] if "cmake_pch" in path.name or path.suffix != ".cpp" else [path]


def units(build: Path) -> list[tuple[list[Path], str]]:
    groups = collections.defaultdict(list)
    seen = set()
    for entry in json.loads((build / "compile_commands.json").read_text()):
        flags = DROPPED.sub("", entry["command"]).split(" ", 1)[1]
        for source in map(Path.resolve, sources(Path(entry["file"]))):
            if source not in seen:
                seen.add(source)
                target = entry["output"].split(".dir/")[0]
                groups[target, flags].append(source)
    return sorted(((files, key[-1]) for key, files in groups.items()), key=lambda unit: -len(unit[0]))


def check(path: Path, files: list[Path], flags: str) -> bool:
    path.write_text("".join(f'#include "{file}"\n' for file in files))
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", str(path), "--"]
    done = subprocess.run([*command, *shlex.split(flags)], capture_output=True, text=True)
    print(done.stdout + (done.stderr if done.returncode else ""), end="", flush=True)
    return done.returncode == 0


def main() -> None:
    build = Path(sys.argv[1]).resolve()
    (build / "tidy").mkdir(exist_ok=True)
    found = units(build)
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(
            pool.map(lambda k: check(build / "tidy" / f"unit{k}.cpp", *found[k]), range(len(found)))
        )
    print(f"clang-tidy: {sum(len(files) for files, _ in found)} files, {passed.count(False)} units failed")
    sys.exit(0 if passed and all(passed) else 1)


if __name__ == "__main__":
    main()
