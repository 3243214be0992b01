"""Exporting a peft model: its adapters, in the files that peft itself writes."""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from .._core.job import Job, sync_folder


def is_peft(model: object) -> bool:
    peft = sys.modules.get("peft.peft_model")
    return peft is not None and isinstance(model, peft.PeftModel)


def export_adapters(model: Any, folder: Path, job: Job) -> None:
    """Each file is written aside and then renamed, so a killed export leaves the earlier ones whole."""

    def begin() -> str:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.mkdtemp(prefix=".adapters-", dir=folder)

    staging = Path(job.first(begin))
    try:
        with job.together():
            model.save_pretrained(str(staging), is_main_process=job.rank == 0)
        job.first(lambda: _publish(staging, folder))
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _publish(staging: Path, folder: Path) -> None:
    """A config makes a folder count as an adapter's, so it comes after the weights."""
    for file in sorted(filter(Path.is_file, staging.rglob("*")), key=lambda file: file.suffix == ".json"):
        target = folder / file.relative_to(staging)
        if file.name == "README.md" and target.exists():
            continue
        with file.open("rb") as written:
            os.fsync(written.fileno())
        target.parent.mkdir(exist_ok=True)
        os.replace(file, target)
    sync_folder(folder)
