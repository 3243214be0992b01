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


def generated() -> dict[str, bytes]:
    return {
        "fixed": training(40, sharded=False, varying=False).encode(),
        "varying": training(40, sharded=False, varying=True).encode(),
        "sharded": training(40, sharded=True, varying=False).encode(),
        "sharded_varying": training(40, sharded=True, varying=True).encode(),
        "sharded_varying_1000_steps": training(1000, sharded=True, varying=True).encode(),
    }
