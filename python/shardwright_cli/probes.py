"""Times the operators of a few small networks inside training steps, for CPU ranks.

There an operator costs more than its bytes and products suggest: for its arithmetic, its dispatch, cold
caches and fresh pages. A loop over one operator would show only the first.
"""

import gc
import json
import statistics
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

import shardwright as sw
from shardwright._core.ops import ops
from shardwright._plan.capture import timed_step

from .job import Job
from .messages import Document

WORDS, HEAD_SIZE, TIMED_RUNS = 1024, 32, 5
#: Rows, tokens and width; and images, their side and channels. The first of each is almost all overhead.
TEXTS = ((1, 8, 64), (2, 48, 384), (4, 128, 192), (2, 128, 512))
IMAGES = ((2, 16, 8), (4, 24, 128), (4, 64, 48))


class _Layer(nn.Module):
    """A transformer's layer, of PyTorch's fused operators or else spelt out in single steps."""

    def __init__(self, width: int, is_fused: bool) -> None:
        super().__init__()
        self.is_fused = is_fused
        self.norms = nn.ModuleList((nn.LayerNorm if is_fused else nn.RMSNorm)(width) for _ in range(2))
        self.heads = nn.ModuleList(nn.Linear(width, width, is_fused) for _ in range(4))
        self.up, self.down = nn.Linear(width, 3 * width, is_fused), nn.Linear(3 * width, width, is_fused)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norms[0](x)
        q, k, v = (own(normed).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for own in self.heads[:3])
        if self.is_fused:
            seen = functional.scaled_dot_product_attention(q, k, v)
        else:
            q = q + torch.cat([-q[..., HEAD_SIZE // 2 :], q[..., : HEAD_SIZE // 2]], -1)
            seen = functional.dropout((q @ k.mT / HEAD_SIZE).softmax(-1), 0.1) @ v
        x = x + self.heads[3](seen.transpose(1, 2).flatten(2))
        wide = self.up(self.norms[1](x))
        wide = functional.gelu(wide) if self.is_fused else functional.silu(wide) * wide.tanh()
        result: Tensor = x + self.down(wide)
        return result


class _Classifier(nn.Module):
    def __init__(self, *parts: nn.Module) -> None:
        super().__init__()
        self.parts = nn.Sequential(*parts)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.parts(x).flatten(0, -2), labels.flatten())


def _networks() -> Iterator[tuple[nn.Module, tuple[Tensor, Tensor]]]:
    for rows, tokens, width in TEXTS:
        layers = _Layer(width, is_fused=True), _Layer(width, is_fused=False)
        words = torch.randint(WORDS, (rows, tokens))
        yield _Classifier(nn.Embedding(WORDS, width), *layers, nn.Linear(width, WORDS)), (words, words)
    for rows, side, width in IMAGES:
        network = _Classifier(
            *(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
            *(nn.Conv2d(width, 2 * width, 3, padding=1), nn.BatchNorm2d(2 * width), nn.ReLU()),
            *(nn.Conv2d(2 * width, 2 * width, 3, 2, 1), nn.GroupNorm(4, 2 * width), nn.ReLU()),
            *(nn.Conv2d(2 * width, 4 * width, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        )
        yield network, (torch.randn(rows, 3, side, side), torch.randint(width, (rows,)))


def _time_network(job: Job, mesh: DeviceMesh, network: nn.Module, batch: tuple[Tensor, ...]) -> Document:
    runs = []
    for _ in range(min(TIMED_RUNS, job.samples)):
        gc.collect()  # Otherwise the last run's gradients stay, and this one pays for fresh pages.
        capture, seconds = timed_step(network, (batch, {}))
        runs.append(seconds)
    sizes = [parameter.nbytes for parameter in network.parameters()]
    model = sw.parallelize(network, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)

    def passes() -> None:
        optimizer.zero_grad()
        model(*batch).backward()

    step, update = job.time([passes, optimizer.step])
    return {
        "calls": json.loads(ops.efforts_of_calls(capture)),
        "call_seconds": [min(own) for own in zip(*runs, strict=True)],
        "step_seconds": step.seconds,
        "parameter_bytes": statistics.mean(sizes),
        "update_seconds": update.seconds / len(sizes),
    }


def time_networks(job: Job) -> list[Document]:
    torch.manual_seed(0)
    mesh = sw.mesh(probe=job.ranks, device="cpu")
    return [_time_network(job, mesh, network, batch) for network, batch in _networks()]
