"""Runs random programs on random layouts, and compares them with one device.

Each distinct failure is minimised and printed. A seed and a mesh always give the same program. The last line
counts the verdicts, as JSON, and the exit status is 1 if any program failed.
"""

import argparse
import collections
import contextlib
import gc
import json
import math
import os
import re
import sys
import time
import warnings
from pathlib import Path

import torch

import shardwright as sw
from fuzz.judging import HARMLESS, judge_as_written
from fuzz.minimising import masked, minimise
from fuzz.programs import shown
from fuzz.workers import Workers
from fuzz.writer import write


def parse_options():
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    add = parser.add_argument
    add("--mesh", default="2", help="sizes of the axes, such as 3 or 2x2 (default: 2)")
    add("--seeds", default="0:1000", help="FIRST:END, one program for each (default: 0:1000)")
    add("--seconds", type=float, default=math.inf, help="start no program after this long")
    add("--shrink-seconds", type=float, default=10, help="time to minimise one failure (default: 10)")
    add("--compile", action="store_true", help="run the ranks' program under sw.compile, three times")
    add("--special", action="store_true", help="inputs hold infinities, zeros and NaN")
    add("--skip", help="leave out programs whose text matches this regular expression")
    add("--out", type=Path, help="append each minimised failure to this file, as a line of JSON")
    add("--replay", type=Path, help="run the programs for this mesh in such a file, in place of seeds")
    return parser.parse_args()


def programs_for(options, shape):
    if options.replay:
        programs = (p for p in map(json.loads, options.replay.read_text().splitlines()) if p["mesh"] == shape)
    else:
        seeds = range(*map(int, options.seeds.split(":")))
        programs = (write(seed, shape, options.special, options.compile) for seed in seeds)
    return (p for p in programs if p["lines"] and not (options.skip and re.search(options.skip, shown(p))))


def report(program, verdict, workers, known, options):
    """Prints a failure, unless one like it is `known`."""
    if verdict[0] == "raises":
        known[masked(verdict[1])] += 1
        if known[masked(verdict[1])] > 2:
            return
    program, verdict = minimise(program, verdict, workers.run, options.shrink_seconds)
    key = (verdict[0], *sorted(set(re.findall(r"(\w+)\(", " ".join(program["lines"])))))
    known[key] += 1
    if known[key] > 1:
        return
    print(f"--- {verdict[0]}: {verdict[1]}\n{shown(program)}", flush=True)
    if options.out:
        with options.out.open("a") as file:
            file.write(json.dumps(program | {"verdict": verdict}) + "\n")


def warm_up():
    """Does once what each forked rank would otherwise repeat, above all Dynamo's imports."""
    x = torch.ones(2, 2, requires_grad=True)
    x.sum().backward()  # After a compilation, the first one would start threads, which a fork loses.
    sw.compile(lambda x: torch.nn.functional.gelu(x @ x).sum())(x).backward()
    # Dynamo times its guards for a log, and flushes the CPU's caches for that.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0


def main():
    options = parse_options()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    warm_up()
    gc.freeze()  # A collection would walk all of torch's objects, and copy them in each rank.
    shape = [int(size) for size in options.mesh.split("x")]
    counts, known, failed, last = collections.Counter(), collections.Counter(), [], None
    deadline = time.monotonic() + options.seconds
    with contextlib.closing(Workers(shape)) as workers:
        for written in programs_for(options, shape):
            if time.monotonic() > deadline:
                break
            program, verdict = judge_as_written(written, workers.run)
            counts[verdict[0]] += 1
            last = program["seed"]
            if verdict[0] not in HARMLESS:
                failed.append(last)
                report(program, verdict, workers, known, options)
    asked = {"mesh": options.mesh, "compile": options.compile, "special": options.special}
    found = {"last_seed": last, "programs": counts.total(), "failed": len(failed), "kinds": counts}
    print(json.dumps(asked | found | {"failed_seeds": failed}))
    return int(bool(failed))


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    os._exit(status)  # Unloading torch takes seconds.
