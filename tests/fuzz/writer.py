"""Writing a program from a seed. Each statement is tried on one device, and kept if it runs there."""

import random
import re

import torch

from fuzz import computing, shaping
from fuzz.operand import Operand
from fuzz.programs import BACKWARDS, DTYPES, VARIABLE, pruned, value_of
from fuzz.running import scope_for

PASSES = ("merge_products", "fuse_epilogue", "chunk_products", "reduce_gradients")
MAX_ELEMENTS, MAX_DIMS, ATTEMPTS = 1500, 6, 40
FAMILIES = {
    shaping.views: 6,
    shaping.writes: 5,
    shaping.own_writes: 1,
    computing.pointwise: 4,
    computing.reductions: 3,
    shaping.moves: 3,
    computing.products: 3,
    computing.windows: 3,
    computing.draws: 1,
}


def write(seed, mesh, special=False, compiled=False):
    """The program of that seed for a mesh of that shape."""
    torch.default_generator.manual_seed(0)  # A shape may depend on what a statement draws.
    return Writer(seed, list(mesh), special, compiled).write()


def repeats_elements(tensor):
    places = torch.arange(tensor.untyped_storage().nbytes() // tensor.element_size())
    return places.as_strided(tensor.shape, tensor.stride()).unique().numel() < tensor.numel()


class Writer:
    def __init__(self, seed, mesh, special, compiled):
        self.rng = rng = random.Random(f"{seed} {mesh}")
        self.mesh, self.grads = mesh, rng.random() < 0.6
        self.program = {"seed": seed, "mesh": mesh, "inputs": [], "lines": [], "outs": []} | {
            "compile": {name: True for name in PASSES if rng.random() < 0.15} if compiled else None,
            "values": "special" if special else rng.choice(["normal", "normal", "normal", "ties"]),
            "backward": rng.choice(BACKWARDS) if self.grads else None,
        }
        self.scope, self.names = scope_for(None), []

    def runs(self, size, ranks):
        rng = self.rng
        cuts = sorted(rng.randint(0, size) for _ in range(rng.choice([ranks - 1, ranks - 1, ranks + 1])))
        lengths = [end - begin for begin, end in zip([0, *cuts], [*cuts, size], strict=True)]
        owners = [k % ranks if rng.random() < 0.7 else rng.randrange(ranks) for k in range(len(lengths))]
        return "+".join(f"{length}@{owner}" for length, owner in zip(lengths, owners, strict=True) if length)

    def place(self, shape, dtype="f", stored=False):
        """Placements for that shape; with `stored`, for a parameter."""
        rng, words = self.rng, []
        for ranks in self.mesh:
            kind = rng.choice(["R", "S", "S", "S", "runs", "groups", "F" if stored else "P"])
            if (kind == "P" and dtype == "b") or (kind != "P" and not shape):
                kind = "R"
            if kind in "RP":
                words.append(kind)
                continue
            dim = rng.randrange(len(shape))
            size, taken = shape[dim], any(word[1:2] == str(dim) for word in words)
            groups = ["2"] * (size % 2 == 0) + ["3", "2:1"] * (size % 3 == 0)
            if kind == "runs" and size and not taken:
                words.append(f"S{dim}[{self.runs(size, ranks)}]")
            elif kind == "groups" and size and not taken and not stored and groups:
                words.append(f"S{dim}/{rng.choice(groups)}")
            else:
                words.append(f"{'F' if kind == 'F' and not (taken and '[' in ''.join(words)) else 'S'}{dim}")
        if any(word[0] == "F" for word in words):
            words = [re.sub(r"\[.*", "", word) for word in words]
        return ",".join(words)

    def new(self, shape, dtype="f", **bounds):
        """The name of a further input."""
        rng, shape = self.rng, list(shape)
        name = f"a{len(self.program['inputs'])}"
        param = dtype == "f" and rng.random() < 0.2
        plain = self.names and not param and rng.random() < 0.15
        spec = {"name": name, "shape": shape, "dtype": dtype, "seed": rng.randrange(10**6), "param": param}
        spec["place"] = None if plain else self.place(shape, dtype, param)
        spec |= {"grad": self.grads and dtype in "fc" and rng.random() < 0.85, **bounds}
        if len(shape) > 1 and rng.random() < 0.2:
            spec["order"] = rng.sample(range(len(shape)), len(shape))
        self.program["inputs"].append(spec)
        self.scope[name] = value_of(spec, self.program).requires_grad_(spec["grad"])
        return name

    def like(self, shape, dtype="f", broadcast=True):
        """The name of a variable or a further input that has, or broadcasts to, that shape."""
        rng, shape, scope = self.rng, list(shape), self.scope
        fitting = [n for n in self.names if list(scope[n].shape) == shape and scope[n].dtype == DTYPES[dtype]]
        if fitting and rng.random() < 0.5:
            return rng.choice(fitting)
        if broadcast and rng.random() < 0.4:
            shape = [rng.choice([size, size, 1]) for size in shape][rng.randint(0, len(shape)) :]
        return self.new(shape, dtype)

    def same(self, shape, dtype="f"):
        return self.like(shape, dtype, broadcast=False)

    def indices(self, shape, size):
        """The name of a further input that indexes a dim of that size."""
        return self.new(shape, "i", high=max(size, 1))

    def index_of_dim(self, size, fancy, length):
        rng = self.rng
        start = rng.randint(0, max(size - 1, 0))
        kinds = [":", ":", "slice", "slice", "int", "None, :"] + ["fancy", "list", "mask"] * fancy
        match rng.choice(kinds) if size else ":":
            case "int":
                return str(start - rng.choice([0, size]))
            case "slice":
                end = rng.randint(start + (rng.random() < 0.95), size + 1)
                return f"{start}:{end}:{rng.choice([1, 1, 2, 3])}"
            case "fancy":
                return self.new([length], "i", low=-size, high=size)
            case "list":
                return str(rng.sample(range(size), min(size, length)))
            case "mask":
                return self.new([size], "b")
            case text:
                return text

    def index(self, shape):
        fancy, length = self.rng.random() < 0.3, self.rng.randint(1, 3)
        indexed = shape[: self.rng.randint(1, max(1, len(shape)))]
        return f"[{', '.join(self.index_of_dim(size, fancy, length) for size in indexed) or '...'}]"

    def guarded(self, name, text, may_read_itself):
        """A write to that variable, as autograd allows it. Raises if one device's result is undefined."""
        tensor = self.scope[name]
        mentioned = VARIABLE.findall(text)
        memory = tensor.untyped_storage().data_ptr()
        if (
            repeats_elements(tensor)
            or any(self.scope[n].untyped_storage().data_ptr() == memory for n in mentioned if n != name)
            or (mentioned.count(name) > 1 and not may_read_itself)
        ):
            raise ValueError("the write overlaps itself or its source")
        of_a_leaf = tensor.is_leaf or (tensor._base is not None and tensor._base.is_leaf)
        if tensor.requires_grad and (of_a_leaf or "out=" in text):
            return f"with torch.no_grad():\n    {text}"
        return text

    def add_statement(self, name):
        """Adds a statement on that variable, or raises."""
        program, x = self.program, Operand.of(name, self.scope[name], self.rng)
        spatial = 3 <= len(x.shape) <= 5
        odds = [odds * (spatial or family is not computing.windows) for family, odds in FAMILIES.items()]
        family = self.rng.choices(list(FAMILIES), odds)[0]
        text, made = self.rng.choice(family(self, x))(), f"v{len(program['lines'])}"
        is_write = family in (shaping.writes, shaping.own_writes)
        text = self.guarded(name, text, family is shaping.own_writes) if is_write else f"{made} = {text}"
        exec(text, self.scope)
        if not is_write:
            if self.scope[made].numel() > MAX_ELEMENTS or self.scope[made].dim() > MAX_DIMS:
                raise ValueError("the result is too large")
            self.names.append(made)
            program["outs"].append(made)
        program["lines"].append(text)

    def write(self):
        rng, program = self.rng, self.program
        sizes = [1, 2, 2, 3, 3, 4, 4, 5, 6, 6, 7, 8] + [0] * (rng.random() < 0.1)
        shape = [rng.choice(sizes) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4]))]
        self.names.append(self.new(shape, rng.choice("f" * 12 + "ic")))
        wanted = rng.randint(2, 9)
        for _ in range(ATTEMPTS):
            if len(program["lines"]) == wanted:
                break
            inputs = len(program["inputs"])
            try:
                self.add_statement(rng.choice(self.names[-2:] + self.names))
            except Exception:
                del program["inputs"][inputs:]
        if program["compile"] is not None or rng.random() < 0.3:
            program["outs"] = [o for o in program["outs"][:-1] if rng.random() < 0.3] + program["outs"][-1:]
        return pruned(program)
