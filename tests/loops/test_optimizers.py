"""Master weights, a state that is split further than the weights, Muon and torchao, beside one device."""

import copy
import functools
import io

import pytest
import ranks
import torch
import torch.distributed as dist
from loops.rigs import assert_same_weights
from torch import nn

import shardwright as sw
from support import assert_same, strict

OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, lr=1e-2, eps=1e-4),
    "fused": functools.partial(torch.optim.Adam, lr=1e-2, eps=1e-4, fused=True),
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, foreach=True),
    "adagrad": functools.partial(torch.optim.Adagrad, lr=1e-2, eps=1e-4),
    "adafactor": functools.partial(torch.optim.Adafactor, lr=1e-2),
}


def pair(mesh, plan=None, width=10, dtype=torch.float32, **options):
    single = nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 7)).to(mesh.device_type, dtype)
    return single, sw.parallelize(copy.deepcopy(single), mesh, plan, **options)


def give_gradients(seed, *models):
    """The same to the last bit, so that only the step can differ."""
    generator = torch.Generator().manual_seed(seed)
    for parameters in zip(*(model.parameters() for model in models), strict=True):
        gradient = torch.randn(parameters[0].shape, generator=generator).bfloat16()
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter).add_(gradient.to(parameter.device))


@pytest.mark.mesh((3,), (2, 2))
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_state_that_is_split_further_than_the_weights(mesh, name):
    plan, words = ({"0.weight": "R,S0"}, "S0,R") if mesh.ndim == 2 else ({}, "S0")
    single, model = pair(mesh, plan, inputs=words, split_optimizer=mesh.mesh_dim_names[0])
    optimizers = [OPTIMIZERS[name](own.parameters()) for own in (single, model)]
    schedules = [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) for optimizer in optimizers]
    for _ in range(3):
        x = torch.randn(6, 6, device=mesh.device_type)
        batches = x, x[sw.local_slices(x.shape, mesh, words)]
        for own, rows, optimizer, schedule in zip(
            (single, model), batches, optimizers, schedules, strict=True
        ):
            optimizer.zero_grad()
            optimizer.step(lambda own=own, rows=rows: own(rows).square().mean().backward())
            schedule.step()
    assert_same_weights(model, single, 1e-5)
    assert sw.placements(model[0].weight) == plan.get("0.weight", "R")
    for moment in optimizers[1].state[model[0].weight].values():
        if moment.shape == model[0].weight.shape:
            assert sw.local(moment).numel() <= {3: 24, 4: 15}[mesh.size()]


@pytest.mark.parametrize(
    "options", [{"plan": {"*": "F0"}}, {"split_optimizer": "tp"}], ids=["zero3", "zero1"]
)
def test_narrow_weights_follow_their_masters_also_across_a_checkpoint(mesh, tmp_path, options):
    def fresh():
        narrow, model = pair(mesh, dtype=torch.bfloat16, master_dtype=torch.float32, **options)
        return narrow.float(), model, torch.optim.AdamW(model.parameters(), 1e-4)

    wide, model, optimizer = fresh()
    reference = torch.optim.AdamW(wide.parameters(), 1e-4)
    for step in range(6):
        give_gradients(step, wide, model)
        reference.step(), optimizer.step()
        if step == 1:
            sw.save({"model": model, "optimizer": optimizer}, tmp_path)
            _, model, optimizer = fresh()
            sw.load({"model": model, "optimizer": optimizer}, tmp_path)
        if step == 2:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        if step == 3:
            with torch.no_grad():
                wide[0].weight[0], model[0].weight[0] = 2.0, 2.0
    for got, want in zip(model.parameters(), wide.parameters(), strict=True):
        assert_same(master := optimizer.state[got]["master"], want, tolerance=1e-6)
        assert sw.full(got).equal(sw.full(master).bfloat16())
        assert sw.local(master).numel() < master.numel()
        assert optimizer.state[got]["exp_avg"].dtype == torch.float32


def test_the_programs_hooks_see_the_parameters_and_bad_options_are_refused(mesh):
    single, model = pair(mesh, split_optimizer="tp")
    seen = []
    for own in (single, model):
        optimizer = torch.optim.SGD(own.parameters(), 0.1)
        optimizer.register_step_pre_hook(lambda *_, own=own: own[0].weight.grad.mul_(3) is None or None)
        optimizer.register_step_post_hook(lambda *_, own=own: seen.append(sw.full(own[0].weight).clone()))
        give_gradients(0, own)
        optimizer.step()
    assert_same(*seen[::-1])
    with pytest.raises(sw.InputError, match="LBFGS"):
        torch.optim.LBFGS(model.parameters()).step(lambda: 0)
    for name, value in (("offload", "weights"), ("split_optimizer", ["dp"]), ("offload", True)):
        with pytest.raises(sw.InputError, match=f"{name}= has"):
            pair(mesh, **{name: value})
    with pytest.raises(sw.InputError, match="different values for split_optimizer="):
        pair(mesh, split_optimizer=["tp"] * dist.get_rank())


class Lookahead(torch.optim.Optimizer):
    def __init__(self, parameters, hides):
        super().__init__(parameters := list(parameters), {})
        inner = torch.optim.SGD(parameters, 0.1, 0.9)
        self.inner_step, self.inner = inner.step, None if hides else inner

    def step(self):
        self.inner_step()
        for parameter in self.param_groups[0]["params"] if self.inner else ():
            parameter.data.mul_(0.5)


@pytest.mark.parametrize("hides", [False, True])
def test_an_optimizer_that_steps_another(mesh, hides):
    single, model = pair(mesh, split_optimizer="tp")
    optimizers = [Lookahead(own.parameters(), hides) for own in (single, model)]
    for step in range(2):
        give_gradients(step, single, model)
        optimizers[0].step(), optimizers[1].step()
    assert_same_weights(model, single, 1e-6)


@pytest.mark.gpu_only
def test_the_weights_of_a_split_step_come_back_in_one_gather(mesh):
    _, model = pair(mesh, dtype=torch.bfloat16, split_optimizer="tp", master_dtype=torch.float32)
    give_gradients(0, model)
    with sw.traffic() as log:
        torch.optim.AdamW(model.parameters()).step()
    assert len(log) == 1
    assert log.bytes <= 0.6 * sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.mesh((3,), (2, 2))
@pytest.mark.parametrize("words", ["R", "F0", "S1"])
def test_muon_orthogonalises_each_matrix_once(mesh, words):
    from torch.optim import _muon

    shapes = [(8, 6)] * 5 + [(5, 9)] * 2 + [(6, 6)]
    single = nn.ParameterList(torch.randn(shape, device=mesh.device_type) for shape in shapes)
    single.forward = lambda: None
    model = sw.parallelize(copy.deepcopy(single), mesh, {"*": words + ",S0" * (mesh.ndim - 1)})
    optimizers, calls = [torch.optim.Muon(own, 0.1) for own in (single, model)], []
    original = _muon._zeropower_via_newtonschulz
    for step in range(2):
        give_gradients(step, single, model)
        optimizers[0].step()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_muon, "_zeropower_via_newtonschulz", lambda *a: calls.append(0) or original(*a))
            optimizers[1].step()
    assert_same_weights(model, single, 1e-6)
    dist.all_gather_object(counts := [0] * mesh.size(), len(calls) // 2)
    assert sum(counts) == len(shapes)
    assert max(counts) <= -(-len(shapes) // mesh.size())


def low_bit_steps(mesh, folder, name, words, resumes):
    optim = pytest.importorskip("torchao.optim")
    torch.compiler.set_stance("force_eager")
    single, model = pair(mesh, {"*.weight": words}, width=768)
    optimizers = [getattr(optim, name)(own.parameters(), 1e-2) for own in (single, model)]
    for step in range(4):
        give_gradients(step, single, model)
        optimizers[0].step()
        if step >= 2 * resumes:
            optimizers[1].step()
        if step == 1:
            (sw.load if resumes else sw.save)({"model": model, "optimizer": optimizers[1]}, folder / name)
    assert_same_weights(model, single, 1e-6)
    codes = optimizers[1].state[model[0].weight]["exp_avg.codes"]
    assert codes.element_size() == 1
    assert sw.local(codes).numel() < codes.numel() <= model[0].weight.numel()


def all_low_bit_steps(mesh, **options):
    for name in ("AdamW8bit", "AdamW4bit", "AdamWFp8"):
        torch.manual_seed(0)
        low_bit_steps(mesh, name=name, **options)


def test_low_bit_optimizers_step_as_on_one_device_and_resume_on_other_ranks(tmp_path):
    assert not ranks.job(all_low_bit_steps, 2, folder=tmp_path, words="F0", resumes=False)
    assert not ranks.job(all_low_bit_steps, 3, folder=tmp_path, words="S1", resumes=True)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("plan", "inputs"), [({"*": "F0"}, "S0"), ({"0.weight": "S0", "1.weight": "S1"}, None)]
)
def test_float8_layers_keep_their_splits(mesh, plan, inputs):
    float8 = pytest.importorskip("torchao.float8")
    strict()
    single = nn.Sequential(nn.Linear(32, 64, bias=False), nn.Linear(64, 32, bias=False))
    float8.convert_to_float8_training(single)
    model, x = sw.parallelize(copy.deepcopy(single), mesh, plan, inputs), torch.randn(64, 32)
    with sw.traffic() as log:
        got = model(x[sw.local_slices(x.shape, mesh, inputs or "R")])
    assert sw.placements(got) == (inputs or "P")
    assert log.bytes <= (sum(p.nbytes for p in single.parameters()) if inputs else 0) + 256
    for result in (got, want := single(x)):
        result.sin().sum().backward()
    assert_same(got, want)
    for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad, tolerance=1e-2)


@pytest.mark.parametrize("average", ["equal", "moving"])
def test_averaged_weights_stay_split(mesh, average):
    from torch.optim import swa_utils

    strict()
    single, model = pair(mesh, {"*": "F0"}, inputs="S0")
    function = swa_utils.get_ema_multi_avg_fn(0.5) if average == "moving" else None
    averages = [swa_utils.AveragedModel(own, multi_avg_fn=function) for own in (single, model)]
    for step in range(3):
        give_gradients(step, single, model)
        with sw.traffic() as log:
            for own, averaged in zip((single, model), averages, strict=True):
                torch.optim.SGD(own.parameters(), 0.1).step()
                averaged.update_parameters(own)
        assert log.bytes == 0
    x = torch.randn(4, 6, device=mesh.device_type)
    assert_same(averages[1](x.chunk(2)[dist.get_rank()]), averages[0](x))
    assert sw.placements(averages[1].module[0].weight) == "F0"
