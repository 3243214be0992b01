"""Includes point one way: planner -> passes -> plugin <- ops, with support below all and cli above."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
OFFLINE = ("planner/common/", "planner/layer_search/")
#: What each folder may include, beside itself and support/. The nearest folder that is listed decides.
ALLOWED = {
    "support/": (),
    "allocator/": (),
    "plugin/": (),
    "ops/": ("plugin/",),
    "passes/": ("plugin/",),
    "planner/": ("passes/", "plugin/"),
    "planner/common/": (),
    "planner/layer_search/": ("planner/common/",),
    "planner/galvatron/": OFFLINE,
    "planner/model_search/": (*OFFLINE, "passes/", "plugin/"),
    "cli/": (*OFFLINE, "planner/galvatron/", "allocator/"),
}
GALVATRON_ENTRY = ("planner/layer_search/layer_plan_file.cpp", "planner/galvatron/plan_file.h")
TOP = tuple(folder for folder in ALLOWED if folder.count("/") == 1)


def owner(path):
    return max((folder for folder in ALLOWED if path.startswith(folder)), key=len)


def includes(folder):
    """Quotes are for the project's own headers, but one in angle brackets would be found too."""
    for file in (ROOT / folder).rglob("*"):
        path = file.relative_to(ROOT).as_posix()
        if file.suffix in (".h", ".cpp", ".cu", ".cuh") and owner(path) == folder:
            for mark, header in re.findall(r'^\s*#\s*include\s*(["<])([^">]+)', file.read_text(), re.M):
                if mark == '"' or header.startswith(TOP):
                    yield path, header


@pytest.mark.parametrize("folder", [folder for folder in ALLOWED if folder != "planner/"])
def test_a_folder_includes_only_what_lies_below_it(folder):
    found = set(includes(folder))
    assert found
    allowed = (folder, "support/", *ALLOWED[folder])
    assert {pair for pair in found if not pair[1].startswith(allowed)} <= {GALVATRON_ENTRY}
