"""Ranks that pass None where others pass images, and what a model reads besides its arguments."""

import copy
import itertools
import random
import types
import weakref
from unittest.mock import patch

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import shardwright as sw
from shardwright._model import host_draws
from shardwright._model.review import Review
from support import assert_same


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.vision = nn.Linear(8, 8), nn.Linear(4, 8)

    def forward(self, text, images=None, mask=None):
        x = self.words(text) * (1 if mask is None else mask)
        return (x if images is None else torch.cat([x, self.vision(images)])).square().mean()


@pytest.mark.mesh((2,), (3,))
@pytest.mark.parametrize("plan", [{}, {"*": "F0"}], ids=["whole", "stored"])
def test_none_is_an_empty_piece(mesh, plan):
    one, rank = Mixed().to(mesh.device_type), mesh.get_local_rank()
    model = sw.parallelize(copy.deepcopy(one), mesh, plan, inputs="S0")
    for step, holders in enumerate(([0], [1], [], [0, 1], [1], [1])):
        text, images = torch.randn(mesh.size(), 2, 8), torch.randn(len(holders), 3, 4)
        own = (
            {"images": images[holders.index(rank)]}
            if rank in holders
            else {"images": None}
            if step % 2
            else {}
        )
        model(text[rank], **own).backward()
        whole = [t.flatten(0, 1).to(mesh.device_type) for t in (text, images)]
        one(*whole[: 2 if holders else 1]).backward()
    for ours, theirs in zip(model.parameters(), one.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)


def test_keywords_may_come_in_any_order(mesh):
    one, rank = Mixed().to(mesh.device_type), mesh.get_local_rank()
    model = sw.parallelize(copy.deepcopy(one), mesh, inputs="S0")
    batch = {name: torch.randn(4, 8, device=mesh.device_type) for name in ("text", "mask")}
    own = {name: batch[name].chunk(2)[rank] for name in sorted(batch, reverse=rank == 1)}
    assert_same(model(**own), one(**batch))


def test_what_cannot_be_an_empty_piece_is_refused(mesh):
    first, text = mesh.get_local_rank() == 0, torch.ones(1, 8)
    model = sw.parallelize(Mixed(), mesh, inputs={"text": "S0", "mask": "S0", "images": "R"})
    with pytest.raises(
        sw.InputError, match="mask is None on rank 1, but on others it has an entry for each row"
    ):
        model(text, mask=text if first else None)
    with pytest.raises(sw.InputError, match="images is None on rank 1"):
        model(text, torch.ones(3, 4) if first else None)
    with pytest.raises(
        sw.InputError, match=r"mask\[1\] is a rank's own piece on some ranks, but not on rank 1"
    ):
        model(text, mask=[text] * (2 if first else 1))
    with pytest.raises(sw.InputError, match="mask is None on rank 1"):
        model(text, mask=torch.ones(1, 1, 8, 8) if first else None)
    assert model(text).isfinite()


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.shift = torch.zeros(4)

    def forward(self, x):
        noise = torch.from_numpy(numpy.random.rand(4)).float() + random.random() if self.training else 0
        return super().forward(x) + (self.shift + noise).to(x.device)


def seed_hosts(seed):
    random.seed(seed)
    numpy.random.seed(seed)


def test_a_call_draws_the_first_ranks_numbers_from_python_and_numpy(mesh):
    one, x = Noisy().to(mesh.device_type), torch.ones(2, 4, device=mesh.device_type)
    model = sw.parallelize(copy.deepcopy(one), mesh, {"weight": "S0"})
    model.eval()(x)
    seed_hosts(0)
    want = [one(x) for _ in range(4)]
    seed_hosts(dist.get_rank())
    own = random.getstate()
    for expected in want:
        assert_same(model.train()(x), expected)
    assert (random.getstate() == own) == (dist.get_rank() > 0)


def test_the_states_of_the_hosts_generators_come_back_whole():
    def draw():
        return [random.gauss(0, 1), numpy.random.randn(), random.randbytes(2500), *numpy.random.rand(400)]

    seed_hosts(1)
    for _ in range(3):  # Every other one leaves a spare normal number.
        public, saved = random.getstate(), host_draws.states()
        numbers = draw()
        seed_hosts(2)
        host_draws.restore(saved)
        assert (random.getstate(), draw()) == (public, numbers)


def test_ranks_that_differ_only_in_a_spare_normal_number_draw_alike(mesh):
    model = sw.parallelize(nn.Linear(4, 4), mesh, {"weight": "S0"})
    model.register_forward_hook(lambda _, __, y: y * 0 + random.gauss(0, 1), prepend=True)
    seed_hosts(0)
    second = [random.gauss(0, 1) for _ in range(2)][1]
    seed_hosts(0)
    for _ in range(2 if dist.get_rank() else 1):
        random.gauss(0, 1)
    assert sw.full(model(torch.ones(4))).tolist() == pytest.approx([second] * 4)


def test_a_model_that_begins_to_draw_late_draws_alike_on_all_ranks(mesh):
    model, x = sw.parallelize(Noisy().eval(), mesh, {"weight": "S0"}), torch.ones(2, 4)
    seed_hosts(dist.get_rank())
    late = itertools.chain([0, 0, 0], (numpy.random.rand() + random.random() for _ in range(2)))
    model.register_forward_hook(lambda _, __, y: y * 0 + next(late), prepend=True)
    results = [sw.full(model(x)) for _ in range(5)]
    assert all(y.min() == y.max() for y in results)
    assert results[3].min() != results[4].min() > 0


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.temperature, self.shift, self.seen = 1.0, None, 0
        self.register_buffer("scale", torch.ones(4))

    def forward(self, x):
        self.seen += dist.get_rank()
        y = super().forward(x) / self.temperature * self.scale + getattr(self, "offset", 0)
        return y if self.shift is None else y + self.shift


CHANGES = {
    "a number": lambda model, own: setattr(model, "temperature", own),
    "a new number": lambda model, own: setattr(model, "offset", own),
    "a tensor": lambda model, own: setattr(model, "shift", torch.full_like(model.scale, own)),
    "a buffer": lambda model, own: model.scale.fill_(own),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("plan", "calls"), [({"0.weight": "S0"}, 0), ({"0.weight": "S0"}, 5), ({}, 5)])
def test_what_begins_to_differ_at_any_call_is_refused_at_that_call(mesh, change, plan, calls):
    model, x = sw.parallelize(nn.Sequential(Tempered()), mesh, plan), torch.ones(2, 4)
    for step in range(calls):
        model[0].temperature = 1.0 + step
        model(x)
    CHANGES[change](model[0], 1.0 + dist.get_rank())
    # Where nothing is split, tensors are compared only in backward, and so only once.
    for _ in range(2 if plan else 1):
        with pytest.raises(RuntimeError, match=r"that aten::(div|add|mul).* differs between ranks"):
            model(x).sum().backward()
    CHANGES[change](model[0], 2.0)
    assert model(x).isfinite().all()


SCALE, SETTINGS = 1.0, {"shift": 0.0, "unread": 0}


def shifted(y):
    return y + SETTINGS["shift"]


class Surrounded(nn.Linear):
    def forward(self, x):
        return self.finish(super().forward(x) * SCALE)

    def finish(self, y):
        return shifted(y) / self.config.temperature


@pytest.mark.parametrize("key", ["SCALE", "shift", "temperature"])
def test_a_global_or_a_setting_that_begins_to_differ_is_refused_at_that_call(mesh, key):
    model, x = sw.parallelize(Surrounded(4, 4), mesh, {"weight": "S0"}), torch.ones(2, 4)
    model.config = types.SimpleNamespace(temperature=1.0)
    table = {"SCALE": globals(), "shift": SETTINGS, "temperature": vars(model.config)}[key]
    for step in range(5):
        table[key], SETTINGS["unread"] = 1.0 + step, step * dist.get_rank()
        model(x)
    table[key] = 1.0 + dist.get_rank()
    with pytest.raises(RuntimeError, match=r"that aten::(div|add|mul).* differs between ranks"):
        model(x)
    table[key] = 1.0
    assert model(x).isfinite().all()


def test_a_replaced_config_is_watched_and_the_old_one_freed(mesh):
    model, x = sw.parallelize(Surrounded(4, 4), mesh, {"weight": "S0"}), torch.ones(2, 4)
    model.config = types.SimpleNamespace(temperature=1.0, large=torch.ones(4))
    old = weakref.ref(model.config.large)
    model(x)
    model.config = types.SimpleNamespace(temperature=1.0)
    model(x)
    assert old() is None
    model.config.temperature += dist.get_rank()
    with pytest.raises(RuntimeError, match=r"that aten::div.* differs between ranks"):
        model(x)


def test_modules_that_a_call_makes_cause_no_new_survey(mesh):
    class Sliced(nn.Sequential):
        def forward(self, x):
            return nn.Sequential(*self)(x)

    model, x = sw.parallelize(Sliced(nn.Linear(4, 4)), mesh, {"0.weight": "S0"}), torch.ones(2, 4)
    model(x)
    with patch.object(Review, "_survey", autospec=True, side_effect=Review._survey) as survey:
        model(x)
        assert survey.call_count == 0
        model[0] = nn.Linear(4, 4)
        model(x)
        assert survey.call_count == 1


def test_an_attribute_that_differs_is_refused(mesh):
    model = sw.parallelize(Noisy().eval(), mesh, {"weight": "S0"})
    model.shift += dist.get_rank()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"a plain tensor that aten::add.* differs between ranks"):
            model(torch.ones(2, 4))
    model.shift.zero_()
    assert model(torch.ones(2, 4)).isfinite().all()


@pytest.mark.parametrize("read", ["full", "sum", "tolist"])
def test_unlike_replicas_of_no_model_are_refused_when_read(mesh, read):
    x = sw.shard(torch.ones(4, 4, device=mesh.device_type), mesh, "S0")
    own = torch.full((4, 4), 1.0 + dist.get_rank(), device=mesh.device_type)
    reads = {
        "full": lambda t: sw.full(t).cpu(),
        "sum": lambda t: t.sum().item(),
        "tolist": lambda t: t.tolist(),
    }
    makers = {
        "that aten::mm took beside a sharded one": own.clone,
        "sw.shard": lambda: sw.shard(own, mesh, "R"),
    }
    for cause, make in makers.items():
        # A GPU compares a few reads late, unless these are the first.
        with pytest.raises(RuntimeError, match=f"{cause}.* differ(s|ed) between ranks"):
            for _ in range(8 if x.is_cuda else 1):
                with sw.traffic() as log:
                    result = (x @ make()).tanh()
                assert len(log) == 0
                reads[read](result)


class Careless(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        if dist.get_rank() == 0 and not sw.is_sharded(x):
            (y.detach() * torch.ones(4, device=y.device)).sum().item()
        unread = torch.full((len(y), 3, 3), float(dist.get_rank()), device=y.device)  # As torch.empty may be.
        return torch.baddbmm(unread, y, y.mT, beta=0).sum()


@pytest.mark.parametrize("inputs", [None, "S0"])
def test_unread_values_and_one_ranks_logging_are_not_refused(mesh, inputs):
    model = sw.parallelize(Careless(4, 4), mesh, inputs=inputs)
    model(torch.ones(2, 3, 4)).backward()
    assert model.weight.grad.isfinite().all()


def test_a_plain_operand_may_change_or_go_after_its_use(mesh):
    x, scale = (
        sw.shard(torch.ones(4, 4, device=mesh.device_type), mesh, "S0"),
        torch.ones(4, device=mesh.device_type),
    )
    result, memory = x * scale, StorageWeakRef(scale.untyped_storage())
    scale.fill_(dist.get_rank())
    del scale
    assert memory.expired()
    assert sw.full(result).sum() == 16
