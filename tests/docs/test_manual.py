"""The manual's snippets run, its links resolve, and its generated pages are current.

Each page runs from top to bottom in an empty folder. The words after a code fence say what a block is:

    python                   runs on two CPU ranks, after the page's earlier blocks
    python needs-gpu         is only checked against the package's signatures; so is needs-download
    diff                     changes the page's script, which runs again; "@@" separates its hunks
    text output              is part of what the block before it printed on the first rank
    json NAME, text NAME     is a file in the folder
    sh                       its `shardwright` commands run
    sh slow                  their options are only looked up in --help
"""

import ast
import contextlib
import functools
import inspect
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
import types
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from loops.rigs import launched

import shardwright as sw

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
TUTORIAL = "docs/tutorial.md"
FOLDERS = "allocator benchmarks cli cmake cpp_examples docs ops passes planner plugin python python_examples"
FOLDERS = [*FOLDERS.split(), "support", "tests", ".ci"]
COMMAND = os.environ.get("SHARDWRIGHT_COMMAND", str(Path(sys.executable).with_name("shardwright")))
FENCE = re.compile(r"^```(\w*) ?(.*)\n((?s:.*?))^```$", re.MULTILINE)
GENERATOR = runpy.run_path(str(ROOT / "docs/generate.py"))
UNRUN = ("needs-gpu", "needs-download")


class Block(NamedTuple):
    language: str
    mark: str
    text: str
    line: int


def read(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page):
    text = read(page)
    return [Block(*found.groups(), text.count("\n", 0, found.start(3))) for found in FENCE.finditer(text)]


def commands(page):
    """The arguments of each `shardwright` command, and whether it is slow."""
    for block in blocks(page):
        for line in block.text.splitlines() if block.language == "sh" else ():
            if "shardwright" in (words := shlex.split(line, comments=True)):
                yield words[words.index("shardwright") + 1 :], block.mark == "slow"


@functools.cache
def sources():
    kinds = ("", ".py", ".pyi", ".cpp", ".h", ".cu", ".txt", ".cmake", ".in", ".toml", ".sh")
    paths = [*ROOT.iterdir(), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))]
    texts = {path: path.read_bytes() for path in paths if path.suffix in kinds and path.is_file()}
    return {path: text.decode() for path, text in texts.items() if b"\0" not in text}


@pytest.fixture
def folder(page, tmp_path):
    for block in blocks(page):
        if "." in block.mark:
            (tmp_path / block.mark).write_text(block.text)
    return tmp_path


def patched(script, diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert script.count(old) == 1, f"the script does not have exactly one\n{old}"
        script = script.replace(old, new)
    return script


def words(text):
    return [float(word) if re.fullmatch(r"\d+\.\d+", word) else word for word in text.split()]


def contains(text, part):
    text, part = words(text), words(part)
    return any(text[k : k + len(part)] == pytest.approx(part, abs=2e-4) for k in range(len(text)))


def run(page, folder):
    """Returns what each block printed."""
    module = sys.modules["snippet"] = types.ModuleType("snippet")  # Dynamo looks a function's module up.
    script, outputs = "", []
    with contextlib.ExitStack() as undo:
        undo.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        for block in blocks(page):
            if block.mark == "output" and torch.distributed.get_rank() == 0:
                assert contains(outputs[-1], block.text), f"line {block.line}, but printed:\n{outputs[-1]}"
            if block.language == "diff":
                script = patched(script, block.text)
                code = compile(script, f"<{page}, changed at line {block.line}>", "exec")
            elif block.language == "python" and block.mark not in UNRUN:
                script += block.text
                code = compile("\n" * block.line + block.text, str(ROOT / page), "exec")
            else:
                continue
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(code, vars(module))
            outputs.append(output.getvalue())
    return outputs


@pytest.mark.cpu_only
@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL and "```python\n" in read(page)])
def test_python_snippets_run(mesh, page, folder):
    if "import transformers" in read(page):
        pytest.importorskip("transformers")
    if "Trainer(" in read(page):
        launched()
    assert run(page, folder)


@pytest.mark.cpu_only
def test_each_step_of_the_tutorial_gives_the_one_device_losses(mesh, tmp_path):
    one_device, *steps = (words(" ".join(re.findall("loss (.*)", text))) for text in run(TUTORIAL, tmp_path))
    assert steps and one_device[-1] < one_device[0]
    for losses in steps:
        assert losses == pytest.approx(one_device, abs=2e-4)


def resolve(name):
    return functools.reduce(getattr, name.split(".")[1:], sw)


def test_the_few_snippets_that_cannot_run_fit_the_signatures():
    unrun = [block.text for page in PAGES for block in blocks(page) if block.mark in UNRUN]
    assert 0 < len(unrun) <= 5
    for node in (node for text in unrun for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.Call) and (name := ast.unparse(node.func)).startswith("sw."):
            inspect.signature(resolve(name)).bind(*node.args, **{word.arg: word for word in node.keywords})


def shardwright(*arguments, folder=None):
    done = subprocess.run([COMMAND, *arguments], cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, f"{arguments}: {done.stderr}"
    return done.stdout


@functools.cache
def options_of(*subcommand):
    return set(re.findall(r"--[\w-]+", shardwright(*subcommand, "--help")))


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))])
def test_commands_run(page, folder):
    for arguments, slow in commands(page):
        if not slow:
            shardwright(*arguments, folder=folder)
        elif options := {word for word in arguments if word.startswith("--")}:
            assert options <= options_of(*arguments[: 2 if arguments[0] == "profile" else 1]), arguments


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(path)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_and_reach_every_page():
    broken, reached = [], {ROOT / "README.md"}
    for page in [*PAGES, "CHANGELOG.md"]:
        for target in re.findall(r"\]\((?!https:)(.*?)\)", FENCE.sub("", read(page))):
            name, _, anchor = target.partition("#")
            path = Path(os.path.normpath((ROOT / page).parent / name)) if name else ROOT / page
            if not path.exists() or (anchor and anchor not in anchors(path)):
                broken.append(f"{page}: {target}")
            if name:
                reached.add(path)
    assert not broken
    assert not {ROOT / page for page in PAGES} - reached


def test_what_the_manual_names_exists():
    manual, source = "\n".join(map(read, PAGES)), "\n".join(sources().values())
    for name in re.findall(r"\bsw(?:\.\w+)+", manual):
        resolve(name)
    paths = re.findall(rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/[\w/.-]*[\w/]", manual)
    assert not [path for path in paths if not (ROOT / path).exists()]
    assert not [name for name in re.findall(r"SHARDWRIGHT_\w+", manual) if name not in source]
    targets = " ".join(re.findall(r"^([\w -]+):", read("Makefile"), re.MULTILINE)).split()
    assert not set(re.findall(r"(?m)(?:`|^)make ([\w-]+)(?=`| +#| [A-Z]+=|$)", manual)) - set(targets)


def test_pages_that_the_source_names_exist():
    pattern = re.compile(r"docs/[\w/-]+\.md")
    named = [(path, page) for path, text in sources().items() for page in pattern.findall(text)]
    assert named
    assert not [(path, page) for path, page in named if not (ROOT / page).exists()]


@pytest.mark.parametrize("name", GENERATOR["PAGES"])
def test_generated_pages_are_current(name):
    written = read(f"docs/reference/{name}")
    if name == "operators.md" and f"torch {GENERATOR['RELEASE']}" not in written:
        pytest.skip("the page lists the operators of another release of torch")
    assert written == GENERATOR["page"](name), "Run `make docs`."
