"""`shardwright doctor`: versions, and what works. A broken part hides no other."""

import importlib
import importlib.metadata
import platform
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

EXTRAS = {
    "transformers": "its models, and the GPT-2 demo",
    "huggingface_hub": "sw.load_pretrained by a hub name",
    "peft": "LoRA",
    "numpy": "calling dcp.save and dcp.load directly",
}


def import_problem() -> str:
    try:
        importlib.import_module("shardwright")
    except Exception as error:  # A library for another torch fails in many ways.
        return f"cannot import shardwright: {error}"
    return ""


def _version(package: str, absent: str = "not installed") -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return absent


def _plugin() -> str:
    import torch

    import shardwright as sw

    whole = torch.arange(8.0).view(2, 4)
    product = torch.ones(3, 2) @ sw.shard(whole, sw.virtual_mesh(tp=2), "S1")
    if not sw.local(product).equal((torch.ones(3, 2) @ whole)[:, :2]):
        raise RuntimeError("a sharded product is wrong")
    return f"works ({sw.library_path()})"


def _gloo() -> str:
    import torch.distributed as dist

    if not (dist.is_available() and dist.is_gloo_available()):
        raise RuntimeError("this torch was built without gloo")
    return "available (gloo)"


def _gpus() -> str:
    import torch

    if not torch.cuda.is_available():
        return "none: " + ("no device or no driver" if torch.version.cuda else "this torch has no CUDA")
    backend = "NCCL" if torch.distributed.is_nccl_available() else "but no NCCL"
    return (
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, {backend}"
    )


def _compiled(name: str, absent: str) -> Callable[[], str]:
    def find() -> str:
        folders = importlib.import_module("shardwright").__path__
        return next((str(Path(f, name)) for f in folders if Path(f, name).exists()), f"not built: {absent}")

    return find


def _command() -> str:
    beside_python = shutil.which("shardwright", path=str(Path(sys.executable).parent))
    return beside_python or shutil.which("shardwright") or "the shardwright command is not on PATH"


def main() -> int:
    """The exit status is 1 if sharded tensors cannot be used."""
    rows = {
        "shardwright": _version("shardwright"),
        "python": platform.python_version(),
        "torch": _version("torch"),
    }
    parts = {
        "plugin": _plugin,
        "CPU ranks": _gloo,
        "GPUs": _gpus,
        "allocator": _compiled("libshardwright_allocator.so", "it needs a CUDA toolkit at build time"),
        "planner": _command,
        "CMake package": _compiled("cmake", "install with pip to get it"),
    }
    for name, part in parts.items():
        try:
            rows[name] = part()
        except Exception as error:  # Reporting it is the point.
            said = f"BROKEN: {error}"
            rows[name] = "unknown, for the same reason" if said in rows.values() else said
    rows |= {
        package: _version(package, f"not installed; needed for {use}") for package, use in EXTRAS.items()
    }
    for name, text in rows.items():
        print(f"{name:17}{text}")
    return int(not (rows["plugin"].startswith("works") and rows["CPU ranks"].startswith("available")))
