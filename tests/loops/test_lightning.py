"""Lightning's Trainer and Fabric on a parallelized model, beside a Trainer on one device."""

import copy

import pytest
import torch
from gpu.launching import launch
from loops.rigs import assert_same_weights, launched
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwright as sw

lightning = pytest.importorskip("lightning")
torchmetrics = pytest.importorskip("torchmetrics")
pytestmark = pytest.mark.filterwarnings("ignore")


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 1))
        self.gain = nn.Parameter(torch.ones(()))
        self.accuracy, self.seen = (
            torchmetrics.Accuracy("multiclass", num_classes=3),
            torchmetrics.SumMetric(),
        )

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.net(batch[0]) * self.gain, batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.accuracy(self.net(batch[0]), batch[1])
        self.seen(len(batch[1]))
        self.log_dict({"accuracy": self.accuracy, "seen": self.seen})
        self.log("rows", float(len(batch[1])), reduce_fx="sum", sync_dist=True)

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2, eps=1e-4)


def images():
    generator = torch.Generator().manual_seed(3)
    return TensorDataset(
        torch.randn(9, 2, 6, 5, generator=generator), torch.randint(3, (9, 6, 5), generator=generator)
    )


def fitted(task, rows, epochs, folder, checkpoint=None, **options):
    best = lightning.pytorch.callbacks.ModelCheckpoint(folder, monitor="accuracy", mode="max")
    quiet = {"logger": False, "enable_model_summary": False, "enable_progress_bar": False}
    steps = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3, "max_epochs": epochs}
    trainer = lightning.Trainer(
        callbacks=[best] if options.get("strategy") else [],
        enable_checkpointing="strategy" in options,
        **quiet,
        **steps,
        **options,
    )
    trainer.fit(task, DataLoader(images(), rows), DataLoader(images(), rows), ckpt_path=checkpoint)
    return trainer


@pytest.mark.own_gpus
@pytest.mark.parametrize(("plan", "inputs", "rows"), [({"0.weight": "F0"}, "S0", 2), ({}, "S2", 4)])
def test_a_fit_its_metrics_and_its_resume_are_one_devices(mesh, tmp_path, plan, inputs, rows):
    import shardwright.lightning  # noqa: F401

    launched()
    single = Task()
    first, second = copy.deepcopy(single), Task()
    options = {"strategy": "shardwright", "accelerator": mesh.device_type, "devices": 2}
    sw.parallelize(first.net, mesh, plan, inputs)
    fitted(first, rows, 1, tmp_path, **options).save_checkpoint(tmp_path / "first.ckpt")
    sw.parallelize(second.net, mesh, {"*.weight": "F0"}, inputs)
    trainer = fitted(second, rows, 2, tmp_path, tmp_path / "first.ckpt", **options)
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    predictions = torch.cat(
        [sw.full(part).cpu() for part in trainer.predict(second, DataLoader(images(), 4))]
    )

    for metric in (single.accuracy, single.seen):
        metric._to_sync = metric.sync_on_compute = False
    reference = fitted(
        single,
        4,
        2,
        None,
        accelerator="cpu",
        devices=1,
        plugins=[lightning.fabric.plugins.environments.LightningEnvironment()],
    )
    assert metrics == pytest.approx(
        {name: float(value) for name, value in reference.callback_metrics.items()}, rel=1e-4
    )
    assert metrics["rows"] == metrics["seen"] == 9
    assert_same_weights(second, single)
    torch.testing.assert_close(
        predictions, single.eval().net(images().tensors[0]).detach(), atol=2e-3, rtol=0
    )
    assert_same_weights(first, Task.load_from_checkpoint(tmp_path / "first.ckpt", map_location="cpu"), 0)


@pytest.mark.own_gpus
def test_fabric_trains_saves_and_loads(mesh, tmp_path):
    from shardwright.lightning import FabricStrategy

    launched()
    single = Task().net
    model = sw.parallelize(copy.deepcopy(single), mesh, {"*.weight": "F0"}, "S0")
    fabric = lightning.Fabric(accelerator=mesh.device_type, strategy=FabricStrategy(), devices=2)
    fabric.launch()
    _unrelated = sw.parallelize(copy.deepcopy(single), mesh, {}, "S2")
    loader = fabric.setup_dataloaders(DataLoader(images(), 2))
    with pytest.raises(sw.InputError, match="Set the parallelized model up"):
        len(loader)
    wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
    assert len(loader) == len(fabric.setup_dataloaders(DataLoader(images(), 2))) == 3
    reference = torch.optim.SGD(single.parameters(), 0.1, 0.9)
    for (x, y), (whole_x, whole_y) in zip(loader, DataLoader(images(), 4), strict=True):
        fabric.save(tmp_path / "last", state := {"model": wrapped, "optimizer": optimizer})
        for _ in range(2):
            fabric.load(tmp_path / "last", state)
            optimizer.zero_grad()
            fabric.backward(loss := nn.functional.cross_entropy(wrapped(x), y))
            optimizer.step()
        reference.zero_grad()
        (expected := nn.functional.cross_entropy(single(whole_x), whole_y)).backward()
        reference.step()
        assert float(fabric.all_reduce(loss.detach(), reduce_op="sum")) == pytest.approx(
            expected.item(), rel=1e-4
        )
    assert_same_weights(model, single, 1e-5)


@pytest.mark.cpu_only
def test_a_model_that_is_not_parallelized_is_refused(mesh, tmp_path):
    from shardwright.lightning import Strategy

    launched()
    with pytest.raises(sw.InputError, match=r"sw\.parallelize"):
        fitted(Task(), 2, 1, tmp_path, strategy=Strategy(), accelerator="cpu", devices=2)


def fit_in_configure_model(folder):
    import shardwright.lightning  # noqa: F401

    class Late(Task):
        def configure_model(self):
            sw.parallelize(self.net, sw.mesh(device="cpu", dp=-1), {"*.weight": "F0"}, "S0")

    trainer = fitted(Late(), 2, 1, folder, strategy="shardwright", accelerator="cpu", devices=2)
    return trainer.callback_metrics["rows"].item(), sw.placements(trainer.model.net[0].weight)


def test_lightning_may_start_the_job_itself(tmp_path):
    variables = {"LOCAL_RANK": [0, 1], "CUDA_VISIBLE_DEVICES": ""}
    assert launch(fit_in_configure_model, 2, variables, folder=tmp_path) == [(9, "F0")] * 2
