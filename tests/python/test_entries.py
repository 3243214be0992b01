"""What the ranks must have alike is compared at every call of a model, and through every way into it."""

import copy
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw

TENSOR_PARALLEL = {"*.0.weight": "S0", "*.0.bias": "S0", "*.2.weight": "S1"}
DIFFERS = r"differ(s|ed) between ranks"


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)) for _ in range(2)
        )

    def forward(self, x, scale=1):
        for block in self.blocks:
            x = block(x) * scale
        return x


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = Body(), nn.Linear(6, 4)

    def forward(self, x, scale=1, noisy=False):
        return self.head(self.body(x + torch.randn(x.shape).to(x.device) if noisy else x, scale)).tanh()


class Weighted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, weights):
        ctx.weights = weights
        return (y.float() * weights).sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.weights, None


def pair(mesh, plan, **options):
    torch.manual_seed(0)
    one = Headed()
    return sw.parallelize(copy.deepcopy(one), mesh, plan, **options), one


def batch(seed, device="cpu"):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(seed)).to(device)


def assert_same(model, one, **options):
    torch.testing.assert_close(sw.full(model(batch(0), **options)).cpu(), one(batch(0), **options))


def test_a_later_call_with_unlike_arguments_is_refused_and_the_job_goes_on(mesh):
    model, one = pair(mesh, TENSOR_PARALLEL)
    rank = dist.get_rank()
    for _ in range(3):
        assert_same(model, one)
    for call, cause in (
        (lambda: model(batch(rank)), "x differs"),
        (lambda: model(batch(0)[: 2 + rank]), "x differs"),
        (lambda: model(batch(0), scale=1 + rank), "scale differs"),
        (lambda: model(batch(rank).numpy()), "x differs"),
        (lambda: model(batch(rank).tolist()), "x differs"),
        (lambda: model(["text", str(rank)]), "x differs"),
        (lambda: model(types.SimpleNamespace(rows=batch(rank))), "x differs"),
        (lambda: model.train(rank == 0)(batch(0)), "the training mode differs"),
    ):
        with pytest.raises(sw.InputError, match=cause):
            call()
        assert_same(model.train(), one)


@pytest.mark.parametrize("plan", [{}, {"*": "F0"}, TENSOR_PARALLEL], ids=["whole", "stored", "split"])
def test_each_way_into_the_model_notices_a_ranks_own_batch(mesh, plan):
    model, one = pair(mesh, plan)
    own, common = (batch(seed, mesh.device_type) for seed in (dist.get_rank(), 0))
    for entry in (model.forward, model.body, model.body.blocks[1], model.head):
        with pytest.raises(RuntimeError, match=DIFFERS):
            entry(own).tanh().sum().backward()
    for loss in (
        lambda y: (y - own[:, :4]).square().sum(),
        lambda y: y.sum() / own.max(),
        lambda y: (sw.full(y) - own[:, :4]).square().sum(),
        lambda y: (sw.local(y) - own[:, :4]).square().sum(),
        lambda y: Weighted.apply(y, own[:, :4]),
        lambda y: y.sum() / (7 + dist.get_rank()),
    ):
        with pytest.raises(RuntimeError, match=DIFFERS):
            loss(model(common)).backward()
    assert all(parameter.grad is None for parameter in model.parameters())

    model.head(model.body(common)).mul(common[:, :4]).sum().backward()
    one.head(one.body(batch(0))).mul(batch(0)[:, :4]).sum().backward()
    for ours, theirs in zip(model.parameters(), one.parameters(), strict=True):
        torch.testing.assert_close(sw.full(ours.grad).cpu(), theirs.grad)


def test_notes_beside_a_batch_and_the_order_of_keywords_may_differ(mesh):
    class Sum(nn.Linear):
        def forward(self, x, y, **notes):
            return super().forward(x - 2 * y)

    model, rank = sw.parallelize(Sum(6, 2), mesh), dist.get_rank()
    items = [("x", batch(0)), ("y", batch(1)), ("index", [rank]), ("name", str(rank))]
    got = model(**dict(items[::-1] if rank else items))
    torch.testing.assert_close(sw.full(got), sw.full(model(batch(0), batch(1))))


@pytest.mark.mesh((2, 2))
def test_replicas_in_a_batch_that_the_program_has_sharded_are_compared(mesh):
    model, one = pair(mesh, {})
    with pytest.raises(RuntimeError, match=DIFFERS):
        model(sw.shard(batch(dist.get_rank(), mesh.device_type), mesh, "S0,R"))
    output = model(sw.shard(batch(0, mesh.device_type), mesh, "S0,R"))
    torch.testing.assert_close(sw.full(output).cpu(), one(batch(0)))


def test_a_submodule_that_nothing_has_filled_is_refused(mesh):
    with torch.device("meta"):
        model = sw.parallelize(Headed(), mesh)
    for entry in (model.head, model.body):
        with pytest.raises(RuntimeError, match="nothing has filled"):
            entry(batch(0, mesh.device_type))
    sw.initialize(model, Headed)
    assert model.body(batch(0, mesh.device_type)).isfinite().all()


def test_a_ranks_own_labels_as_an_index_are_refused_by_the_operator(mesh):
    model, _ = pair(mesh, {}, inputs="S0")
    labels = torch.full((4, 1), dist.get_rank(), device=mesh.device_type)
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"aten::gather.*sw.from_local"):
        model(batch(0)).gather(1, labels)


@pytest.mark.gpu_only
def test_batches_on_gpus_may_differ_by_rounding_but_a_late_difference_stops_a_save(mesh, tmp_path):
    model, _ = pair(mesh, TENSOR_PARALLEL)
    for step in range(6):
        model(batch(step, "cuda") * (1 + 1e-4 * dist.get_rank() * bool(step)))
    model(batch(dist.get_rank(), "cuda"))
    with pytest.raises(RuntimeError, match=r"differed between ranks .* in a recent call"):
        sw.save({"model": model}, tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("plan", [{}, {"*": "F0"}], ids=["whole", "stored"])
def test_weights_that_one_rank_loads_are_refused_until_all_do(mesh, plan):
    model, one = pair(mesh, plan)
    assert_same(model, one)
    one.load_state_dict({name: 2 * value for name, value in one.state_dict().items()})
    if dist.get_rank() == 1:
        model.load_state_dict(one.state_dict())
    for _ in range(2):
        with pytest.raises(sw.InputError, match=r"body.blocks.0.0.weight differs between ranks"):
            model(batch(0))
    model.load_state_dict(one.state_dict())
    assert_same(model, one)


def test_weights_that_each_rank_loads_differently_are_refused(mesh):
    model, one = pair(mesh, {})
    assert_same(model, one)
    model.head.load_state_dict({"weight": batch(dist.get_rank()), "bias": one.head.bias})
    with pytest.raises(sw.InputError, match=r"head.weight differs"):
        model(batch(0))


def test_a_replica_that_one_rank_writes_through_its_piece_is_refused(mesh):
    model, one = pair(mesh, {})
    pieces = [sw.local(model.head.bias.detach()), one.head.bias.detach()]
    for _ in range(4):
        for piece in pieces:
            piece.add_(1)
        assert_same(model, one)
    if dist.get_rank() == 0:
        pieces[0].add_(1)
    with pytest.raises(sw.InputError, match=r"head.bias differs"):
        model(batch(0))


@pytest.mark.parametrize("plan", [{}, {"*": "F0"}], ids=["whole", "stored"])
@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_learning_rate_that_one_rank_changes_is_refused(mesh, plan, options):
    model, _ = pair(mesh, plan)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for step in range(3):
        model(batch(0)).sum().backward()
        if (step, dist.get_rank()) == (2, 0):
            optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.step()
    with pytest.raises(sw.InputError, match="with one learning rate"):
        model(batch(0))


@pytest.mark.parametrize("inputs", [None, "S0"])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_gradients_that_one_rank_zeroes_are_refused(mesh, inputs, set_to_none):
    model, _ = pair(mesh, {} if inputs else TENSOR_PARALLEL, inputs=inputs)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(6):
        model(batch(step)).sum().backward()
        optimizer.step()
        if (step, dist.get_rank()) != (4, 1):
            optimizer.zero_grad(set_to_none)
    with pytest.raises(sw.InputError, match="zero_grad on every rank"):
        model(batch(0))


@pytest.mark.parametrize("assigns", [False, True])
def test_a_buffer_that_one_rank_changes_is_refused_until_all_do(mesh, assigns):
    model = sw.parallelize(nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)), mesh, inputs="S0")

    def change():
        if assigns:
            model[1].running_var = model[1].running_var.new_full((3,), 7)
        else:
            model[1].running_var.fill_(7)

    for step in range(3):
        model(batch(step + dist.get_rank()))
    if dist.get_rank() == 1:
        change()
    for _ in range(2):
        with pytest.raises(sw.InputError, match=r"1.running_var differs between ranks"):
            model(batch(0))
    change()
    assert model.eval()(batch(0)).isfinite().all()


def test_buffers_that_are_filled_late_or_count_a_ranks_work_are_accepted(mesh):
    class Caching(nn.Linear):
        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(6.0, device=x.device).cos()
            return super().forward(x * self.table)

    model = Caching(6, 2)
    model.register_buffer("table", None)
    model.register_buffer("seen", torch.tensor(0))
    model.register_buffer("own", torch.zeros(()))
    sw.parallelize(model, mesh)
    first = sw.full(model(batch(0)))
    for _ in range(3):
        model.own += dist.get_rank()
        if dist.get_rank() == 0:
            nn.Sequential(nn.ReLU())
            model.seen += 4
            model.table.mul_(1)
        assert sw.full(model(batch(0))).equal(first)
    if dist.get_rank() == 0:
        model.table.zero_()
    with pytest.raises(sw.InputError, match="table differs"):
        model(batch(0))


def test_a_ranks_own_gradient_for_an_output_is_refused(mesh):
    model, one = pair(mesh, TENSOR_PARALLEL)
    own, common = (batch(seed, mesh.device_type)[:, :4] for seed in (dist.get_rank(), 0))
    with pytest.raises(RuntimeError, match="passed to backward differs"):
        model(batch(0)).backward(own)
    with pytest.raises(RuntimeError, match="passed to backward differs"):
        torch.autograd.grad(model(batch(0)), model.head.bias, own)
    model(batch(0)).backward(common)
    one(batch(0)).backward(common.cpu())
    torch.testing.assert_close(sw.full(model.head.bias.grad).cpu(), one.head.bias.grad)


@pytest.mark.parametrize("plan", [{}, {"*": "F0"}, TENSOR_PARALLEL], ids=["whole", "stored", "split"])
def test_transforms_work_through_a_call(mesh, plan):
    model, one = pair(mesh, plan)
    for transform in (
        lambda model, x: torch.func.jvp(model, (x,), (x.cos(),))[1],
        lambda model, x: torch.func.grad(lambda x: model(x).square().sum())(x),
    ):
        got = transform(
            model, sw.shard(batch(0, mesh.device_type), mesh, "R" if "*.0.bias" in plan else "S0")
        )
        torch.testing.assert_close(sw.full(got).cpu(), transform(one, batch(0)))


def test_a_transform_takes_the_ranks_own_rows(mesh):
    one = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).to(mesh.device_type)
    model, x = (
        sw.parallelize(copy.deepcopy(one), mesh, inputs="S0"),
        torch.randn(5, 4, device=mesh.device_type),
    )
    own = x[sw.local_slices(x.shape, mesh, "S0")]

    def gradient(model, x):
        def loss(weights, x):
            return torch.func.functional_call(model, weights, x).square().mean()

        return torch.func.grad(loss)(dict(model.named_parameters()), x)["0.weight"]

    torch.testing.assert_close(sw.full(gradient(model, own)), gradient(one, x))
    for transform in (lambda f: torch.func.grad(f)(own), lambda f: torch.func.jvp(f, (own,), (own,))):
        with pytest.raises(sw.InputError, match=r"sw\.from_local"):
            transform(lambda x: model(x).sum())


def test_a_layer_that_is_added_later_takes_the_first_ranks_values(mesh):
    model, one = pair(mesh, TENSOR_PARALLEL)
    layers = []
    for seed in (0, dist.get_rank()):
        torch.manual_seed(seed)
        layers.append(nn.Linear(6, 6))
    assert_same(model, one)
    one.body.blocks.insert(0, layers[0])
    model.body.blocks.insert(0, layers[1].to(mesh.device_type))
    assert_same(model, one)
    if dist.get_rank() == 0:
        nn.init.zeros_(layers[1].bias)
    with pytest.raises(sw.InputError, match=r"body.blocks.0.bias differs"):
        model(batch(0))


def test_a_layer_that_one_rank_adds_is_refused(mesh):
    model, _ = pair(mesh, {})
    model(batch(0))
    if dist.get_rank() == 0:
        model.extra = nn.Linear(2, 2)
    with pytest.raises(sw.InputError, match="the ranks' models differ"):
        model(batch(0))


def test_ranks_that_are_seeded_apart_at_any_time_draw_the_first_ranks_numbers(mesh):
    model, one = pair(mesh, TENSOR_PARALLEL)
    output = model.eval()(batch(0))
    torch.manual_seed(0)
    wanted = one(batch(0), noisy=True)
    torch.manual_seed(0)
    noise = torch.rand(4, 4, device=mesh.device_type)
    torch.manual_seed(dist.get_rank())
    torch.testing.assert_close(sw.full(torch.rand_like(output)), noise)
    torch.manual_seed(dist.get_rank())
    torch.testing.assert_close(sw.full(model(batch(0), noisy=True)).cpu(), wanted)


class Reading(nn.Module):
    """Reads its scale from further away than any attribute."""

    def __init__(self, read):
        super().__init__()
        self.up, self.down, self.read = nn.Linear(6, 8), nn.Linear(8, 6), read

    def forward(self, x):
        return self.down(self.up(x.tanh() * self.read(x)))


def calls_until_arrived(model):
    for _ in range(4):
        model(batch(0))
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


@pytest.mark.parametrize("inputs", [None, "S0", "R"])
@pytest.mark.parametrize("kind", ["number", "plain tensor"])
def test_what_differs_in_one_ordinary_call_is_found_at_a_following_one(mesh, kind, inputs):
    scales = [1.0]
    model = Reading(lambda x: scales[0] if kind == "number" else torch.full((6,), scales[0], device=x.device))
    sw.parallelize(model, mesh, {} if inputs == "S0" else {"up.*": "S0", "down.weight": "S1"}, inputs=inputs)
    if inputs is None:  # Otherwise no operator of ours would see it.
        model.up.register_forward_hook(lambda _, args, y: y * (model.read(y) if kind == "number" else 1))
    calls_until_arrived(model)
    scales[0] += dist.get_rank()
    model(batch(0))
    scales[0] = 1.0
    with pytest.raises(RuntimeError, match=f"a {kind} that aten::.* differed between ranks"):
        calls_until_arrived(model)
    calls_until_arrived(model)


def test_lasting_tensors_are_compared_in_turn_whoever_wrote_them(mesh):
    tables = torch.ones(20, 6, device=mesh.device_type)
    model = Reading(lambda x: sum(x * table for table in tables))
    sw.parallelize(model, mesh, inputs="S0")
    for step in range(3):
        if dist.get_rank() == 0:
            tables.fill_(step)
        dist.broadcast(tables, 0)
        calls_until_arrived(model)
    tables[-1].data.add_(dist.get_rank())
    with pytest.raises(RuntimeError, match=DIFFERS):
        for _ in range(2):
            calls_until_arrived(model)


def test_ranks_may_read_plain_tensors_in_other_orders(mesh):
    """As a loop over a set of strings does. Fifteen others come first, so a turn ends between the two."""
    others, tables = torch.rand(15, 1, device=mesh.device_type), torch.rand(2, 6, device=mesh.device_type)
    order = [dist.get_rank(), 1 - dist.get_rank()]

    def read(x):
        terms = [x * other for other in others]
        by_place = {k: x * tables[k] for k in order}
        return sum(terms) + by_place[0] - by_place[1]

    model = sw.parallelize(Reading(read), mesh, inputs="S0")
    for _ in range(2):
        calls_until_arrived(model)
    tables[1].data.add_(dist.get_rank())
    with pytest.raises(RuntimeError, match=DIFFERS):
        for _ in range(2):
            calls_until_arrived(model)


def test_shards_that_each_rank_loads_from_other_weights_are_refused(mesh):
    model, one = pair(mesh, {"*": "F0"})
    for _ in range(6):
        model(batch(0)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    model.head.load_state_dict({"weight": batch(dist.get_rank()), "bias": one.head.bias})
    for _ in range(2):
        with pytest.raises(sw.InputError, match=r"head.weight differs"):
            model(batch(0))
    model.load_state_dict(one.state_dict())
    assert_same(model, one)


def differ_at_last(device, destroys):
    scales = [1.0]
    model = sw.parallelize(Reading(lambda _: scales[0]), sw.mesh(dp=2, device=device), inputs="S0")
    calls_until_arrived(model)
    scales[0] += dist.get_rank()
    model(batch(0))
    if destroys:
        dist.destroy_process_group()


@pytest.mark.parametrize("destroys", [False, True])
def test_a_difference_in_the_last_call_fails_the_job(destroys):
    script = f"import test_entries; test_entries.differ_at_last('cpu', {destroys})"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--local-addr=127.0.0.1", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--no-python", sys.executable, "-c", script]
    done = subprocess.run(launch, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert "a number that aten::mul.Tensor took in the model's call differed" in done.stderr
