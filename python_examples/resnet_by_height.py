"""Classifies an image that is split by height with pretrained ResNet-50, and compares with one device.

torchrun --nproc-per-node 2 python_examples/resnet_by_height.py [photo.jpg]
"""

import argparse
import os

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch import Tensor

import shardwright as sw

SIDE = 448
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


def read_image(path: str | None) -> Tensor:
    """Values from 0 to 1, as [3, height, width]. Without a file, a drawing of a honeycomb."""
    if path:
        from PIL import Image

        return (
            torch.from_numpy(np.array(Image.open(path).convert("RGB").resize((SIDE, SIDE)))).permute(2, 0, 1)
            / 255
        )
    y, x = torch.meshgrid(*[torch.arange(SIDE) / 6.0] * 2, indexing="ij")
    waves = x.cos() + (x / 2 + y * 0.866).cos() + (x / 2 - y * 0.866).cos()
    return torch.sigmoid(-4 * waves - 2) * torch.tensor([0.95, 0.7, 0.15]).view(3, 1, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("image", nargs="?", help="needs Pillow; by default, a drawing")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a hub name or a folder")
    options = parser.parse_args()
    os.environ["SHARDWRIGHT_STRICT"] = "1"
    transformers.logging.disable_progress_bar()
    torch.backends.cudnn.allow_tf32 = False
    mesh = sw.mesh(height=-1)

    model = transformers.AutoModelForImageClassification.from_pretrained(options.model).to(mesh.device_type)
    image = ((read_image(options.image) - MEAN) / DEVIATION)[None].to(mesh.device_type)
    with torch.no_grad():
        expected = model(image).logits
        sw.parallelize(model, mesh)
        with sw.traffic() as log:
            logits = sw.full(model(sw.shard(image, mesh, "S2")).logits)
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)
    if dist.get_rank() == 0:
        print(f"{model.config.id2label[int(logits.argmax())]}: {logits.softmax(1).max():.1%}")
        error = (logits - expected).abs().max()
        print(f"logits within {error:.1e} of one device; received {log.bytes / 2**20:.1f} MiB")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
