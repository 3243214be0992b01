"""Writes the reference pages that are made from the source. `make docs` runs it."""

import ast
import collections
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

import shardwright as sw
from shardwright._compat import dynamo_private, patches, torch_private
from shardwright._compile import compilation

DOCS = Path(__file__).parent
RELEASE = ".".join(torch.__version__.split(".")[:2])
#: The API's sections, by the subpackage or module that defines a name.
SECTIONS = {
    "_core": "Meshes, tensors and operators",
    "_model": "Models",
    "_compile": "Compiling",
    "_plan": "Planning",
    "_checkpoint": "Checkpoints",
    "_inspect": "Inspecting",
    "_compat": "DTensor",
    "allocator": "The allocator",
}
KERNELS = ["CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"]
OTHER_FORMATS = ["sparse", "nested", "jagged", "mkldnn", "miopen", "mps", "quantiz", "_test_", "_foobar"]
COVERAGE = {
    "rule": "Splits survive by the operator's factors",
    "view": "Aliases the shard where it can",
    "kernel": "Has sharded code of its own",
    "partly": "Some overloads gather",
    "fallback": "Gathers its operands, with a warning",
}


def fill(text: str, indent: str = "") -> str:
    text = re.sub(r"docs/(\S+/)?([\w-]+\.md)", r"[\2](../\1\2)", " ".join(text.split()))
    return textwrap.fill(text, 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    head, *body = (
        [" ".join(str(cell).split()).replace("|", r"\|") for cell in row] for row in (header, *rows)
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))


def paragraphs(member: Any) -> Iterator[str]:
    """A docstring as Markdown. The entries under a heading such as "Args:" become a list."""
    if not member.__doc__:
        raise ValueError(f"{member} is public, but has no docstring")
    for part in re.split(r"\n\n|\n(?=[A-Z]\w+:\n)", inspect.cleandoc(member.__doc__)):
        heading, _, body = part.partition("\n")
        if heading in ("Args:", "Attributes:", "Raises:"):
            entries = (entry.split(": ", 1) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body)))
            verb = "Raises " * (heading == "Raises:")
            yield "\n".join(fill(f"- {verb}`{name}`: {text}", "  ") for name, text in entries)
        elif part.startswith("    "):
            yield part
        else:
            yield fill(part)


def signature(name: str, member: Any) -> str:
    parameters = inspect.signature(member).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return fill(f"`{name}{inspect.Signature(bare)}`")


def public() -> Iterator[tuple[str, Any]]:
    for name in sw.__all__:
        member = getattr(sw, name)
        if inspect.ismodule(member):
            for inner, value in inspect.getmembers(member, inspect.isfunction):
                if value.__module__ == member.__name__ and not inner.startswith("_"):
                    yield f"sw.{name}.{inner}", value
        else:
            yield f"sw.{name}", member


def api() -> Iterator[str]:
    yield "# Python API"
    yield "All names are in `shardwright`, which the manual imports as `sw`."
    sections: dict[str, list[tuple[str, Any]]] = {package: [] for package in SECTIONS}
    for name, member in sorted(public(), key=lambda item: (inspect.isclass(item[1]), item[0])):
        sections[member.__module__.split(".")[1]].append((name, member))
    links = {
        SECTIONS[package]: ", ".join(f"[`{name[3:]}`](#{anchor(name, member)})" for name, member in members)
        for package, members in sections.items()
    }
    yield table(["Topic", "Names"], links.items())
    for package, members in sections.items():
        yield f"## {SECTIONS[package]}"
        for name, member in members:
            yield f"### {title(name, member)}"
            if not inspect.isclass(member):
                yield signature(name, member)
            yield from paragraphs(member)
            if inspect.isclass(member) and (listed := "\n".join(methods(member))):
                yield listed


def title(name: str, member: Any) -> str:
    """Anchors have no letter case, so a class is told from a function of its name by a word."""
    return f"`{name}`" + " (class)" * inspect.isclass(member)


def anchor(name: str, member: Any) -> str:
    return re.sub(r"[^\w ]", "", title(name, member).lower()).replace(" ", "-")


def methods(kind: type) -> Iterator[str]:
    for name in vars(kind):
        member = getattr(kind, name, None)
        if not name.startswith("_") and (isinstance(member, property) or inspect.isroutine(member)):
            called = f"`{name}`" if isinstance(member, property) else signature(name, member)
            yield fill(f"- {called}: {member.__doc__}" if member.__doc__ else f"- {called}", "  ")


def operators() -> Iterator[str]:
    ways = collections.defaultdict(set)
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.partition(".")
        if not name.startswith("aten::") or any(word in name for word in OTHER_FORMATS):
            continue
        arguments = torch._C._get_schema(name, overload).arguments
        if any(a.is_out for a in arguments) or not any("Tensor" in str(a.type) for a in arguments):
            continue
        if any(torch._C._dispatch_has_kernel_for_dispatch_key(full_name, key) for key in KERNELS):
            short = name.removeprefix("aten::")
            way = torch.ops.shardwright.coverage(name, overload)
            ways[short if short.endswith("__") else short.removesuffix("_")].add(way)
    groups: dict[str, list[str]] = {way: [] for way in COVERAGE}
    for name, found in sorted(ways.items()):
        if found := found - {"composite"}:
            groups["partly" if len(found) > 1 and "fallback" in found else max(found)].append(name)

    yield "# Operators"
    yield fill(
        f"These are the ATen operators of torch {RELEASE} that have a kernel of their own for dense tensors. "
        "All others are made of these, and in-place and `out=` forms follow their operator. "
        "[Rules](rules.md) says what each family communicates."
    )
    rows = ((f"[{way}](#{way})", COVERAGE[way], len(names)) for way, names in groups.items())
    yield table(["Coverage", "Meaning", "Operators"], rows)
    for way, names in groups.items():
        yield f"## {way}"
        yield fill(", ".join(f"`{name}`" for name in names))


def passes() -> Iterator[str]:
    yield "# Passes"
    yield fill(
        "Each pass is a keyword of `sw.compile` that takes `True` or `False`, and they run in this order. "
        "`sw.explain` lists those that changed a graph. There are [further options](compile.md#options)."
    )
    rows = (
        (
            f"`{p.name}`",
            "on" if p.default else "off",
            p.summary + ". Inductor replaces it" * (not p.with_inductor),
        )
        for p in compilation.passes()
    )
    yield table(["Pass", "Default", "Effect"], rows)


def private_python_names() -> list[str]:
    """What the two files import from a private place, and the private attributes that they read."""
    tree, names = ast.parse(inspect.getsource(torch_private) + inspect.getsource(dynamo_private)), set()
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and node not in inner:
            name = re.sub(r"^dist\.", "torch.distributed.", ast.unparse(node))
            names.add(name if re.fullmatch(r"torch[\w.]+", name) else f".{node.attr}")
        elif isinstance(node, ast.keyword | ast.Constant):
            word = node.arg if isinstance(node, ast.keyword) else node.value
            names |= {f".{word}"} if str(word).isidentifier() else set()
    return sorted((name for name in names if re.search(r"\._(?!_)", name)), key=lambda n: (n[0] == ".", n))


def pytorch() -> Iterator[str]:
    yield "# What shardwright changes in PyTorch"
    yield fill(
        "Importing shardwright only registers a backend, and the other changes come later. "
        "Plain tensors behave as "
        "before, although a patched method costs them a few microseconds. A library is patched when it is "
        "imported. If a release of PyTorch has moved a target, the first mesh warns."
    )
    times: dict[str, dict[str, list[str]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for patch in patches.PATCHES:
        times[patch.when][patch.reason].append(f"`{patch.target.replace(':', '.')}`")
    for when, reasons in times.items():
        yield f"## {when[0].upper()}{when[1:]}"
        yield table(["What", "Why"], ((", ".join(targets), reason) for reason, targets in reasons.items()))
    yield "## Private names in C++"
    yield "These are all in `plugin/torch_internals.h`."
    comments = re.findall(r"(?m)(?:^ *///.*\n)+", (DOCS.parent / "plugin/torch_internals.h").read_text())
    yield "\n".join(fill("- " + comment.replace("///", ""), "  ") for comment in comments)
    yield "## Private names in Python"
    yield fill(
        "These are all in `torch_private.py` and `dynamo_private.py` of `python/shardwright/_compat/`. A "
        "name that starts with a dot is an attribute or keyword of one of PyTorch's classes."
    )
    yield fill(", ".join(f"`{name}`" for name in private_python_names()))


PAGES = {"api.md": api, "operators.md": operators, "passes.md": passes, "pytorch.md": pytorch}


def page(name: str) -> str:
    text = "\n\n".join(["<!-- Generated by `make docs`. Edit the source instead. -->", *PAGES[name]()])
    return text + "\n"


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / "reference" / name).write_text(page(name), "utf-8")
