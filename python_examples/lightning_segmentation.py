"""Lightning trains a small U-Net to find discs in noisy images. Each rank holds a band of every image.

    torchrun --nproc-per-node 2 python_examples/lightning_segmentation.py --size 256

The ranks exchange only the rows at the edges of their bands, so an image may be too large for one device.
"""

import argparse

import lightning
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

import shardwright as sw
from shardwright.lightning import Strategy


class Discs(torch.utils.data.Dataset):
    def __init__(self, seeds, size):
        self.seeds, self.size = seeds, size

    def __len__(self):
        return len(self.seeds)

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.seeds[index])
        points = torch.cartesian_prod(*[torch.linspace(0, 1, self.size)] * 2)
        mask = (torch.cdist(points, torch.rand(3, 2, generator=generator)) < 0.2).any(1).view(self.size, -1)
        return (mask + torch.randn(mask.shape, generator=generator))[None], mask.long()


def layers(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = layers(1, 8), layers(8, 16), layers(24, 8)
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, images):
        fine = self.down(images)
        coarse = F.interpolate(self.middle(F.max_pool2d(fine, 2)), fine.shape[2:])
        return self.head(self.up(torch.cat([fine, coarse], 1)))


class Segmentation(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.overlap = net, torchmetrics.JaccardIndex("binary")

    def training_step(self, batch):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.overlap.update(self.net(batch[0]).argmax(1), batch[1])
        self.log("overlap", self.overlap)

    def on_train_epoch_end(self):
        loss, overlap = (self.trainer.callback_metrics[name].item() for name in ("loss", "overlap"))
        self.print(f"epoch {self.current_epoch}: loss {loss:.4f}, intersection over union {overlap:.3f}")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 2e-2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=128, help="the height and width of an image")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--out", default="segmentation", help="a folder for the checkpoint")
    options = parser.parse_args()

    mesh = sw.mesh(height=-1)
    net = sw.parallelize(UNet(), mesh, inputs="S2")
    trainer = lightning.Trainer(
        strategy=Strategy(),
        accelerator=mesh.device_type,
        max_epochs=options.epochs,
        default_root_dir=options.out,
        logger=False,
        enable_progress_bar=False,
    )
    training, held_out = Discs(range(32), options.size), Discs(range(32, 40), options.size)
    loaders = torch.utils.data.DataLoader(training, 4, shuffle=True), torch.utils.data.DataLoader(held_out, 4)
    trainer.fit(Segmentation(net), *loaders)


if __name__ == "__main__":
    main()
