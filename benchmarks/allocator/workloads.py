"""Seeded traces shaped like the training of a decoder of width 4096 in bfloat16."""

import collections
import itertools
import random

WIDTH, INNER, VOCABULARY, LAYERS = 4096, 11008, 32000, 8
WEIGHTS = [2 * WIDTH * WIDTH] * 4 + [2 * WIDTH * INNER] * 3
SAVED_PER_TOKEN = [4 * WIDTH, 4, *[2 * WIDTH] * 6, 128, 4 * WIDTH, 4, *[2 * INNER] * 4]
COMPUTE, GATHER, REDUCE = range(3)


class Trace:
    """The device runs `lag` marks behind the host."""

    def __init__(self, lag: int = 12) -> None:
        self.lines: list[str] = []
        self._ids = itertools.count()
        self._marks: collections.deque[int] = collections.deque()
        self._lag = lag

    def allocate(self, size: int, stream: int = COMPUTE) -> int:
        block = next(self._ids)
        self.lines.append(f"alloc {block} {size} {stream}")
        return block

    def free(self, *blocks: int) -> None:
        self.lines += [f"free {block}" for block in blocks]

    def hand_over(self, block: int, source: int, target: int) -> None:
        self._marks.append(mark := next(self._ids))
        self.lines += [f"mark {mark} {source}", f"wait {target} {mark}", f"record_stream {block} {target}"]
        if len(self._marks) > self._lag:
            self.lines.append(f"done {self._marks.popleft()}")


def training(steps: int, sharded: bool, varying: bool) -> str:
    """If `sharded`, over 8 ranks: weights are gathered on one stream and gradients reduced on another."""
    trace, lengths = Trace(), random.Random(0)
    owned = [sum(WEIGHTS) // 8] if sharded else WEIGHTS
    for size in owned * LAYERS * 3:  # with the optimizer's two moments
        trace.allocate(size)

    def gather() -> list[int]:
        blocks = [trace.allocate(sum(WEIGHTS), GATHER)] if sharded else []
        for block in blocks:
            trace.hand_over(block, GATHER, COMPUTE)
        return blocks

    for _ in range(steps):
        tokens = lengths.randrange(1024, 8193, 8) if varying else 4096
        saved, gradients = [], []
        for _ in range(LAYERS):
            weights = gather()
            for size in SAVED_PER_TOKEN:
                temporary = trace.allocate(2 * WIDTH * tokens)
                saved.append(trace.allocate(size * tokens))
                trace.free(temporary)
            trace.free(*weights)
        trace.free(*[trace.allocate(size * VOCABULARY * tokens) for size in (2, 4, 4)])
        for _ in range(LAYERS):
            weights, whole = gather(), []
            for size, weight in itertools.zip_longest(reversed(SAVED_PER_TOKEN), WEIGHTS):
                temporary = trace.allocate(size * tokens)
                whole += [trace.allocate(weight)] if weight else []
                trace.free(saved.pop(), temporary)
            if sharded:
                flat = trace.allocate(2 * sum(WEIGHTS))
                trace.hand_over(flat, COMPUTE, REDUCE)
                gradients.append(trace.allocate(owned[0], REDUCE))
                trace.free(flat, *whole, *weights)
            else:
                gradients += whole
        trace.free(*gradients)
        trace.lines.append("sync")
    return "\n".join(trace.lines)


def expert_parallel(
    seed: int, steps: int = 12, layers: int = 8, width: int = 2048, experts: int = 4, streams: int = 1
) -> str:
    """A rank with some of the experts, which take turns on `streams` streams. The rows that it receives, and
    each expert's share of them, change in every layer and step. Rows travel on one stream, and the gradients
    of dense weights are summed on another."""
    trace, draw = Trace(), random.Random(seed)
    row, inner = 2 * width, 7 * width // 2
    dense, weights = [row * width] * 4, [width * inner] * 3 * experts
    for size in (dense + weights) * layers * 3:
        trace.allocate(size)

    def exchange(rows: int, arriving: int) -> int:
        trace.hand_over(rows, COMPUTE, GATHER)
        arrived = trace.allocate(arriving * row, GATHER)
        trace.hand_over(arrived, GATHER, COMPUTE)
        trace.free(rows)
        return arrived

    for _ in range(steps):
        tokens = draw.randrange(4096, 8193, 8)
        passed, gradients = [], []
        for _ in range(layers):
            shares = [draw.gammavariate(1.5, 1) for _ in range(experts)]
            busy = 2 * tokens * draw.lognormvariate(0, 0.3)
            loads = [1 + int(busy * share / sum(shares)) for share in shares]
            attention = [trace.allocate(size * tokens) for size in (2 * row, 4, *[row] * 6, 64, 2 * row, 32)]
            arrived = exchange(trace.allocate(2 * tokens * row), sum(loads))
            saved, outputs = [], []
            for expert, load in enumerate(loads):
                saved.append([trace.allocate(load * inner, expert % streams) for _ in range(4)])
                outputs.append(trace.allocate(load * row))
            joined = trace.allocate(sum(loads) * row)
            trace.free(*outputs)
            passed.append((loads, saved, arrived, [*attention, exchange(joined, 2 * tokens)]))
        trace.free(*[trace.allocate(size * VOCABULARY * tokens) for size in (2, 4, 4)])
        for loads, saved, arrived, others in reversed(passed):
            incoming, outputs = exchange(trace.allocate(2 * tokens * row), sum(loads)), []
            for load, kept in zip(reversed(loads), reversed(saved), strict=True):
                temporaries = [trace.allocate(load * inner) for _ in range(3)]
                gradients += [trace.allocate(size) for size in weights[:3]]
                outputs.append(trace.allocate(load * row))
                trace.free(*kept, *temporaries)
            joined = trace.allocate(sum(loads) * row)
            trace.free(*outputs, incoming, arrived)
            trace.free(exchange(joined, 2 * tokens))
            gradients += [trace.allocate(size) for size in dense]
            bucket = trace.allocate(sum(dense))
            trace.hand_over(bucket, COMPUTE, REDUCE)
            trace.free(bucket, *others)
        trace.free(*[trace.allocate(size) for size in (dense + weights) * layers], *gradients)
        trace.lines.append("sync")
    return "\n".join(trace.lines)


def generated() -> dict[str, bytes]:
    return {
        "fixed": training(40, sharded=False, varying=False).encode(),
        "varying": training(40, sharded=False, varying=True).encode(),
        "sharded": training(40, sharded=True, varying=False).encode(),
        "sharded_varying": training(40, sharded=True, varying=True).encode(),
        "sharded_varying_1000_steps": training(1000, sharded=True, varying=True).encode(),
        "expert_parallel": expert_parallel(0, steps=40).encode(),
    }
