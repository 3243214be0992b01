"""Finds the compiled files, and checks that they were built for the running torch."""

import json
import sys
from pathlib import Path

import torch

REBUILD = "Rebuild it with `make build`, or `pip install --no-build-isolation --force-reinstall --no-deps .`"


def installed_file(name: str) -> Path:
    """A compiled file of this package. An editable install keeps those apart from the Python source."""
    for folder in sys.modules["shardwright"].__path__:
        if (path := Path(folder, name)).exists():
            return path
    raise FileNotFoundError(f"[shardwright] {name} is not part of this installation. {REBUILD}")


def check_torch() -> None:
    """Raises ImportError where opening the libraries would end in an undefined symbol or a crash."""
    built = json.loads(installed_file("built_with.json").read_text())
    running = {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda or "none",
        "cxx11_abi": int(torch.compiled_with_cxx11_abi()),
    }
    for key, value in running.items():
        if built[key] != value:
            raise ImportError(
                f"[shardwright] this library was built for {key} {built[key]}, but Python has {key} {value}. "
                f"{REBUILD}"
            )


def cmake_prefix_path() -> str:
    """The folder to put in `CMAKE_PREFIX_PATH` for `find_package(shardwright)`."""
    return str(installed_file("cmake/shardwrightConfig.cmake").parents[1])


def library_path() -> str:
    """The plugin's shared library, to pass to `torch.ops.load_library` or to link a C++ program with."""
    return str(installed_file("libshardwright.so"))
