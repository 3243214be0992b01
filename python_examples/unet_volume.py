"""Trains a U-Net on a volume that is split in space. Each rank reads only its slab from disk.

torchrun --nproc-per-node 2 python_examples/unet_volume.py [volume.npy]
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import shardwright as sw


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv3d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.SiLU())


class UNet(nn.Module):
    """Written for one device."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.down, self.middle, self.up = block(1, width), block(width, 2 * width), block(3 * width, width)
        self.head = nn.Conv3d(width, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        coarse = F.interpolate(self.middle(F.max_pool3d(skip, 2)), skip.shape[2:], mode="trilinear")
        logits: Tensor = self.head(self.up(torch.cat([skip, coarse], 1)))
        return logits


def sample_volume(folder: str) -> Path:
    """Smooth blobs, written by rank 0 where all ranks of this machine can read them."""
    path = [Path(folder, "volume.npy")]
    if dist.get_rank() == 0:
        np.save(
            path[0], F.interpolate(torch.randn(1, 1, 6, 4, 4), (50, 32, 32), mode="trilinear")[0, 0].numpy()
        )
    dist.broadcast_object_list(path)
    return path[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "volume", nargs="?", type=Path, help="a 3-D array in .npy format; by default, a sample"
    )
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    os.environ["SHARDWRIGHT_STRICT"] = "1"  # An operator that would gather the volume raises instead.
    mesh = sw.mesh(space=-1)
    torch.manual_seed(0)

    with tempfile.TemporaryDirectory() as folder:
        stored = np.load(options.volume or sample_volume(folder), mmap_mode="r")
        if stored.ndim != 3:
            parser.error(f"the volume has shape {stored.shape}. Save one with three dims.")
        slab = torch.from_numpy(stored[sw.local_slices(stored.shape, mesh, "S0")].astype(np.float32))
        volume = sw.from_local(slab.to(mesh.device_type), mesh, "S0")[None, None]

    model = sw.parallelize(UNet(), mesh)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    inside = (volume > volume.mean()).float()
    for step in range(options.steps):
        with sw.traffic() as log:
            optimizer.zero_grad()
            loss = F.binary_cross_entropy_with_logits(model(volume + 0.3 * torch.randn_like(volume)), inside)
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: {volume}, loss {loss.item():.4f}, received {log.bytes / 2**10:.0f} KiB")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
