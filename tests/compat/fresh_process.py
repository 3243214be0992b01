"""Prints as JSON what importing shardwright, and then the first mesh, change in a process."""

import importlib
import json
import logging
import multiprocessing
import pkgutil
import sys
import types
import warnings

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._script import script
from torch.jit._trace import trace
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.overrides import TorchFunctionMode

SLOW_TO_IMPORT = ("torch._dynamo", "torch._inductor", "torch.distributed.checkpoint", "transformers")


def assign(x):
    y = x.clone()
    y[0] = x.sum()
    return y


def shifted(x):
    return x + x.new_tensor([1.0])


def shown(x):
    repr(x)
    return x * 2


def unbound(x):
    y = x + torch.Tensor.new_tensor(x, [1.0])
    torch.Tensor.__setitem__(y, 0, x.sum())
    return y


class Marked(torch.Tensor):
    pass


def with_a_new_module(x):
    return torch.nn.Sequential(torch.nn.ReLU())(x)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="eager", fullgraph=True)


def flex():
    def bias(score, batch, head, row, column):
        return score + score.new_tensor(0.5) * (row - column)

    query = torch.arange(128.0).view(1, 1, 8, 16).sin()
    mask = create_block_mask(lambda batch, head, row, column: row >= column, 1, 1, 8, 8, "cpu")
    return flex_attention(query, query, query, bias, mask)


class Names(TorchFunctionMode):
    """Its table is made before any patch."""

    KNOWN = frozenset({torch.Tensor.tolist, torch.Tensor.__setitem__, torch.Tensor.__repr__})

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append([function.__name__, function in self.KNOWN])
        return function(*args, **kwargs or {})


def seen_by_a_mode(x):
    with Names() as mode:
        shown(assign(shifted(x))).tolist()
    return mode.seen


def place_of_a_warning(x):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        always = torch.is_warn_always_enabled()
        torch.set_warn_always(True)
        x.new_tensor(x)
        torch.set_warn_always(always)
    return [warning.lineno for warning in caught]


def plain_results():
    row, rows = torch.arange(4.0), torch.arange(8.0).view(2, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = {
            "vmap": [torch.vmap(function)(rows) for function in (assign, shifted, shown)],
            "grad": [torch.vmap(torch.func.grad(lambda x: shifted(x).square().sum()))(rows)],
            "jacfwd": [torch.func.jacfwd(assign)(row)],
            "trace": [node.kind() for f in (assign, shifted) for node in trace(f, row).graph.nodes()],
            "make_fx": [make_fx(function)(row).code for function in (assign, shifted)],
            "compile": [compiled(f)(row) for f in (assign, shifted, unbound, with_a_new_module)],
            "subclass": [compiled(shifted)(row.as_subclass(Marked))],
            "flex": [flex()],
            "mode": seen_by_a_mode(row),
            "warning": place_of_a_warning(row),
        }
    return json.loads(json.dumps(results, default=lambda tensor: tensor.tolist()))


def attributes():
    """Of torch's modules and classes, by owner and name. Of hooks and filters, their number."""
    owners = [module for name, module in sys.modules.items() if name.split(".")[0] == "torch"]
    owners = [module for module in owners if type(module) is types.ModuleType]
    owners += [value for module in owners for value in vars(module).values() if issubclass(type(value), type)]
    found = {id(owner): (owner, dict(vars(owner))) for owner in owners}
    for _, own in found.values():
        own |= {f"{k}[]": str(len(v)) for k, v in own.items() if "hooks" in k and isinstance(v, dict)}
    filters = sum(len(getattr(log, "filters", ())) for log in logging.root.manager.loggerDict.values())
    return found | {0: (sys, {"meta_path": str(sys.meta_path), "log filters": str(filters)})}


def changed_since(before):
    names, now, absent = [], attributes(), object()
    for key, (owner, old) in before.items():
        new = now[key][1]
        for name in old.keys() | new.keys():
            a, b = old.get(name, absent), new.get(name, absent)
            same = a is b or (type(a) is type(b) is str and a == b)
            if not same and not isinstance(b, types.ModuleType):
                names.append(f"{owner.__name__.rpartition('.')[2]}.{name}")
    return sorted(names)


def on_a_new_mesh(x):
    mesh = torch.ops.shardwright.define_mesh(["a"], [1], [0], [""], [0], "cpu")
    return torch.ops.shardwright.shard(x, mesh, "S0")


def main():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        report = {"without": pool.apply(plain_results)}
    loaded, before = set(sys.modules), attributes()
    importlib.import_module("shardwright")
    report["import changed"] = changed_since(before)
    report["import loaded"] = [name for name in SLOW_TO_IMPORT if name in sys.modules.keys() - loaded]
    report["after import"] = plain_results()

    scripted, before = script(on_a_new_mesh), attributes()
    sharded = scripted(torch.arange(3.0))
    report["mesh changed"] = changed_since(before)
    report["sharded"] = sharded.tolist()
    report["after a mesh"] = plain_results()

    from shardwright._compat.patches import applied

    late = "torch.distributed.checkpoint.filesystem:_FileSystemWriter.prepare_local_plan"
    report["late"] = [late in applied, pkgutil.resolve_name(late) is applied.get(late)]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
