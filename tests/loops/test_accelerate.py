"""A program's own loop under accelerate, and the loaders that all loops share."""

import copy

import pytest
import torch
import torch.distributed as dist
from loops.rigs import assert_same_weights, launched
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import shardwright as sw

accelerate = pytest.importorskip("accelerate")


def prepared(mesh, *objects, inputs=None, pad=None, **options):
    launched()
    single = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3))
    words = "S0" + ",R" * (mesh.ndim - 1)
    plan = {"0.weight": words.replace("S", "F")}
    model = sw.parallelize(copy.deepcopy(single), mesh, plan, inputs or words, pad)
    accelerator = accelerate.Accelerator(cpu=mesh.device_type == "cpu", **options)
    return accelerator, single, accelerator.prepare(model, *objects)


def whole(batch):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: sw.full(tensor).cpu(), batch)


@pytest.mark.mesh((3,), (2, 2))
def test_a_loop_with_a_schedule_clipping_metrics_and_a_resume(mesh, tmp_path):
    data, count = TensorDataset(torch.randn(13, 5), torch.randint(3, (13,))), mesh.size(0)
    accelerator, single, model = prepared(mesh, gradient_accumulation_steps=2)
    optimizers = [torch.optim.SGD(own.parameters(), 0.3, 0.9) for own in (single, model)]
    # Such programs multiply the length of a schedule by the number of processes.
    schedules = [
        torch.optim.lr_scheduler.LinearLR(o, 1, 0.1, n)
        for o, n in zip(optimizers, (4, 4 * count), strict=True)
    ]
    optimizer, schedule, loader = accelerator.prepare(
        optimizers[1], schedules[1], DataLoader(data, 6 // count)
    )
    assert accelerator.num_processes == count

    def epoch():
        hits, rows, predictions = 0, 0, []
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(logits := model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.2)
                optimizer.step(), schedule.step(), optimizer.zero_grad()
            hits, rows = hits + (logits.argmax(1) == y).sum(), rows + len(y)
            predictions.append(accelerator.gather_for_metrics(logits.detach()))
        totals = accelerator.reduce((hits, torch.tensor(rows, device=accelerator.device)), "sum")
        return [int(total) for total in totals], torch.cat(predictions).cpu()

    close = torch.tensor(
        [100.0 + torch.distributed.get_rank()], dtype=torch.bfloat16, device=accelerator.device
    )
    assert len(accelerator.gather(close)) == mesh.size()
    for _ in range(2):
        expected = []
        for k, (x, y) in enumerate(DataLoader(data, 6)):
            expected.append(single(x))
            (nn.functional.cross_entropy(expected[-1], y) / 2).backward()
            if k:
                nn.utils.clip_grad_norm_(single.parameters(), 0.2)
                optimizers[0].step(), schedules[0].step(), optimizers[0].zero_grad()
        accelerator.save_state(tmp_path)
        epoch()
        accelerator.load_state(tmp_path)
        totals, predictions = epoch()
        torch.testing.assert_close(predictions, torch.cat(expected).detach())
        assert totals == [(predictions.argmax(1) == data.tensors[1]).sum(), 13]
    assert_same_weights(model, single, 1e-5)
    torch.testing.assert_close(accelerator.get_state_dict(model), single.state_dict())
    own = torch.tensor([dist.get_rank()], device=accelerator.device)
    assert accelerator.gather(own).tolist() == list(range(mesh.size()))


class Counting(list):
    def __init__(self, samples):
        super().__init__(samples)
        self.read = []

    def __getitem__(self, index):
        self.read.append(index)
        return super().__getitem__(index)


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def padded(samples):
    return nn.utils.rnn.pad_sequence([sample["ragged"] for sample in samples], batch_first=True)


def paired(samples):
    rows = torch.stack([sample["x"] for sample in samples])
    return {"pairs": torch.cat([rows, -rows]), "count": len(samples)}


def mixed(samples):
    rows = torch.stack([sample["x"] for sample in samples])
    return rows.lerp(rows.flip(0), torch.rand(()))


def packed(samples):
    return [torch.cat([sample["ragged"] for sample in samples])[None]]


def stacked(samples):
    return torch.utils.data.default_collate([(sample["x"], sample["name"]) for sample in samples])


@pytest.mark.mesh((3,), (2, 2))
@pytest.mark.parametrize(
    ("collate", "pad"),
    [
        (None, None),
        ("padded", None),
        ("padded", 0),
        ("paired", None),
        ("paired", 0),
        ("packed", None),
        ("mixed", None),
        ("stacked", 0),
    ],
)
def test_batches_are_one_devices_and_each_rank_reads_its_own_rows(mesh, collate, pad):
    collate, count = collate and globals()[collate], mesh.size(0)
    samples = [{"x": torch.randn(5), "name": f"row {k}"} for k in range(13)]
    for k, sample in enumerate(samples if collate else ()):
        sample["ragged"] = torch.randn(1 + k % 4)
    data = Counting(samples)
    *_, (_, loader) = prepared(mesh, DataLoader(data, 6 // count, shuffle=True, collate_fn=collate), pad=pad)
    torch.manual_seed(5)
    expected = list(DataLoader(samples, 6, shuffle=True, collate_fn=collate))
    torch.manual_seed(5)
    batches = list(loader)
    assert len(loader) == 3
    assert repr(whole(batches)) == repr(expected)
    assert len(data.read) == 2 * 6 // count + 1
    first = torch.utils._pytree.tree_leaves(batches[0])[0]
    assert sw.local(first).numel() < first.numel()


@pytest.mark.cpu_only
def test_streams_samplers_and_ranks_that_are_seeded_apart(mesh):
    rows = list(torch.randn(9, 5))
    uneven = [[0, 3], [1], [2, 4, 8], [5]]
    sampler = DistributedSampler(rows, shuffle=False)
    loaders = [
        DataLoader(Stream(rows), 2),
        DataLoader(rows, batch_sampler=uneven),
        DataLoader(rows, 2, sampler=sampler),
    ]
    *_, (_, stream, grouped, undivided, shuffled) = prepared(
        mesh, *loaders, DataLoader(rows, 2, shuffle=True)
    )
    for loader in (stream, undivided):
        torch.testing.assert_close(whole(list(loader)), list(DataLoader(rows, 4)))
    torch.testing.assert_close(
        whole(list(grouped)), list(DataLoader(rows, batch_sampler=[[0, 3, 1], [2, 4, 8, 5]]))
    )
    torch.manual_seed(0)
    expected = list(DataLoader(rows, 4, shuffle=True))
    torch.manual_seed(dist.get_rank())
    torch.testing.assert_close(whole(list(shuffled)), expected)


class Noise:
    def __len__(self):
        return 8

    def __getitem__(self, _):
        return torch.rand(5)


@pytest.mark.cpu_only
@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("workers", [0, 1])
def test_rows_are_augmented_apart_and_their_replicas_alike(mesh, workers):
    torch.multiprocessing.current_process()._config["daemon"] = False
    options = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
    *_, (_, loader) = prepared(mesh, DataLoader(Noise(), 2, num_workers=workers, **options))
    for _ in range(2):
        rows = torch.cat(whole(list(loader)))
        assert len(rows.unique(dim=0)) == 8
        dist.all_gather(others := [torch.empty_like(rows) for _ in range(4)], rows)
        assert all(other.equal(rows) for other in others)


@pytest.mark.cpu_only
def test_loaders_that_cannot_make_one_batch_fail_on_every_rank(mesh):
    rows, rank = list(torch.randn(8, 5)), dist.get_rank()
    for data in (Stream(rows[rank::2]), rows[: 8 - rank]):
        *_, (_, loader) = prepared(mesh, DataLoader(data, 2))
        with pytest.raises(sw.InputError, match="give different batches"):
            list(loader)
    *_, (_, loader) = prepared(mesh, DataLoader([*rows[:3], None], 2))
    with pytest.raises(RuntimeError if rank == 0 else TypeError, match=r"another rank|NoneType|Tensor"):
        list(loader)

    launched()
    (accelerator := accelerate.Accelerator(cpu=True)).prepare(DataLoader(rows))
    with pytest.raises(sw.InputError, match="one call of prepare"):
        accelerator.prepare(sw.parallelize(nn.Linear(2, 2), mesh))


def test_plain_arguments_are_whole_up_to_the_last_batch(mesh):
    accelerator, single, (model, loader) = prepared(mesh, DataLoader(Stream(torch.randn(10, 5)), 2))
    trimmed = []
    for batch in loader:
        noise = torch.randn(len(batch), 5)
        result = model(noise)
        assert sw.placements(result) == "S0"
        torch.testing.assert_close(whole(result), single(noise))
        trimmed.append(len(accelerator.gather_for_metrics(result.mean().repeat(4))))
    assert trimmed == [4, 4, 2]
    assert len(model(noise)) == 4
    with accelerator.split_between_processes(noise) as rows:
        assert len(accelerator.gather(model(rows))) == 2
        with pytest.raises(sw.InputError, match="Seed all ranks alike"):
            model(noise + dist.get_rank())


@pytest.mark.cpu_only
def test_a_plateau_schedule_and_a_metric_of_the_ranks_own_values(mesh):
    accelerator, _, model = prepared(mesh)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    _, schedule = accelerator.prepare(
        optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    )
    schedule.step(1.0)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1)
    (metric := pytest.importorskip("torchmetrics").SumMetric()).update(dist.get_rank() + 1.0)
    assert metric.compute() == 3
