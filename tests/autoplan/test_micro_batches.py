"""sw.step against one device that takes the whole batch at once."""

import contextlib
import copy
import functools
import itertools
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from autoplan.steps import assert_steps_alike
from plans import Transformer, mesh_of, tokens
from tiny import transformer
from torch import nn
from torch.nn import functional as F

import shardwright as sw
from support import assert_same

pytestmark = pytest.mark.sends

ROWS, LENGTH, CLASSES = 8, 3, 5


class Net(nn.Module):
    def __init__(self, loss, between=nn.Tanh):
        super().__init__()
        self.embed, self.head, self.loss = nn.Linear(4, 4), nn.Linear(4, CLASSES), loss
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), between()) for _ in range(4))

    def forward(self, x, y, extra=None):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.loss(self, self.head(x), y, extra)


def entropy(z, y, **options):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), **options)


def each(z, y):
    return entropy(z, y, reduction="none").view(y.shape)


def masked(z, y):
    mask = torch.ones_like(y, dtype=z.dtype)
    mask[y < 0] = 0
    return (each(z, y) * mask).sum() / mask.sum().clamp(min=1)


def routed(z):
    chosen = F.one_hot(z.argmax(-1), CLASSES).to(z.dtype)
    return (chosen.mean((0, 1)) * z.softmax(-1).mean((0, 1))).sum()


def ramp(z, length=CLASSES):
    return torch.arange(1, length + 1, dtype=z.dtype, device=z.device)


def last_tokens(z, y):
    return z[torch.arange(len(z), device=z.device), y.ge(0).sum(1) - 1].square().mean()


class OwnMean(torch.autograd.Function):
    @staticmethod
    def forward(context, z):
        return z.sum() / context.__dict__.setdefault("like", z).numel()

    @staticmethod
    def backward(context, gradient):
        return (gradient / context.like.numel()).expand_as(context.like)


CUT = {
    "tokens": lambda m, z, y, _: entropy(z, y),
    "images": lambda m, z, y, _: F.cross_entropy(z.transpose(1, 2), y),
    "class_weights": lambda m, z, y, _: entropy(z, y, weight=ramp(z)),
    "smoothed": lambda m, z, y, _: entropy(z, y, label_smoothing=0.1),
    "smoothed_weights": lambda m, z, y, _: entropy(z, y, weight=ramp(z), label_smoothing=0.1),
    "summed": lambda m, z, y, _: entropy(z, y, reduction="sum"),
    "given_divisor": lambda m, z, y, _: entropy(z, y, reduction="sum") / 8,
    "own_length": lambda m, z, y, _: z.square().sum() / len(z) + (z / z.numel()).sum(),
    "guarded_length": lambda m, z, y, _: z.square().sum() / max(z.size(0) * z.size(1), 1) / min(len(z), 64),
    "batch_mean": lambda m, z, y, _: F.kl_div(z.log_softmax(-1), z.detach().sigmoid(), reduction="batchmean"),
    "masked": lambda m, z, y, _: masked(z, y),
    "normalised": lambda m, z, y, _: (each(z, y) * (y.ge(0) / y.ge(0).sum(dtype=z.dtype))).sum(),
    "labels_alone": lambda m, z, y, _: z.mean() * (y + 100).double().mean() / y.abs().sum(1).max(),
    "selected": lambda m, z, y, _: F.cross_entropy(z[y >= 0], y[y >= 0]) + z[y == 1].square().mean(),
    "guarded": lambda m, z, y, _: entropy(z, y) if y.ge(0).any() else z.sum() * 0,
    "terms": lambda m, z, y, _: entropy(z, y) + z.abs().mean() + z.sum() / 9 + m.head.weight.square().sum(),
    "learnt_factor": lambda m, z, y, _: masked(z, y) * m.head.bias[0].exp() - m.head.bias[0],
    "router": lambda m, z, y, _: entropy(z, y) + routed(z),
    "root": lambda m, z, y, _: F.mse_loss(z, z.detach().sin()).sqrt(),
    "dice": lambda m, z, y, _: 1 - (z.sigmoid() * y.ge(0)[..., None]).sum() / (z.sigmoid().sum() + 1),
    "own_labels": lambda m, z, y, _: entropy(z, z.argmax(-1).masked_fill(z[..., 0] > z[..., 1], -100)),
    "last_tokens": lambda m, z, y, _: last_tokens(z, y),
    "time_first": lambda m, z, y, _: entropy(z.transpose(0, 1), y.t()),
}
UNCUT = {
    "contrastive": lambda m, z, y, _: (z[:, 0] @ z[:, 1].t()).logsumexp(1).mean(),
    "neighbours": lambda m, z, y, _: (z - z.roll(1, 0)).square().mean(),
    "halves": lambda m, z, y, _: z[: len(z) // 2].square().mean(),
    "least_length": lambda m, z, y, _: z.square().sum() / max(len(z), 4),
    "most_rows": lambda m, z, y, _: z.square().sum() / min(len(z), 3),
    "most_tokens": lambda m, z, y, _: z.square().sum() / min(z.shape[0] * z.shape[1], 12),
    "rounded_length": lambda m, z, y, _: z.square().sum() / math.ceil(z.size(0) / 4),
    "large_batches": lambda m, z, y, _: z.square().mean() + (z.mean(0).square().sum() if len(y) >= 8 else 0),
    "first_rows": lambda m, z, y, _: z[:4].square().mean(),
    "by_place": lambda m, z, y, _: (z.mean((1, 2)) * ramp(z, len(z))).mean(),
    "centred": lambda m, z, y, _: (z - z.mean(0)).square().mean(),
    "largest": lambda m, z, y, _: z.max(),
    "hardest": lambda m, z, y, _: each(z, y).flatten().topk(4).values.mean(),
    "read_count": lambda m, z, y, _: each(z, y).sum() / max(int(y.ge(0).sum()), 1),
    "selected_length": lambda m, z, y, _: (own := z[y >= 0]).sum() / max(len(own), 1),
    "fixed_size": lambda m, z, y, _: z.reshape(ROWS, -1).square().sum(1).sqrt().mean(),
    "unseen_branch": lambda m, z, y, _: z.square().sum() / (len(z) if y.lt(0).all(1).any() else 1),
    "own_function": lambda m, z, y, _: OwnMean.apply(z.square()),
}


def batch_of(rows=ROWS):
    """Rows 2 to 5 have no label, so neither have two micro-batches of four."""
    y = torch.randint(CLASSES, (rows, LENGTH))
    y[2:6], y[0, :2], y[1, 0] = -100, -100, 1
    return torch.randn(rows, LENGTH, 4, dtype=torch.float64), y


@functools.cache
def plan_for(mesh, schedule="1f1b", **options):
    pinned = {"*.0.weight": "S0", "*": "R"} if "tp" in mesh.mesh_dim_names else None
    model = Net(CUT["tokens"]).double()
    document = sw.plan(model, mesh, batch_of(), micro_batches=4, pinned=pinned, **options).to_dict()
    for k, block in enumerate(document["blocks"] if "pp" in mesh.mesh_dim_names else ()):
        block["stage"] = k // 2 if schedule in ("1f1b", "gpipe") else k
    return sw.Plan(document | {"schedule": schedule})


def pair(model, mesh, plan, **options):
    reference = copy.deepcopy(model.to(mesh.device_type, torch.float64))
    return sw.parallelize(model, mesh, plan, **options), reference


def on_axis(mesh, axis):
    mesh = mesh_of(mesh.device_type, **{axis: 2})
    return mesh, plan_for(mesh, **({"inputs": "S0"} if axis == "dp" else {}))


@pytest.mark.parametrize("axis", ["pp", "dp"])
@pytest.mark.parametrize("name", CUT)
def test_losses_that_are_functions_of_sums(mesh, name, axis):
    model, reference = pair(Net(CUT[name]), *on_axis(mesh, axis))
    assert_steps_alike(model, reference, batch_of())
    seen = set()
    model.register_forward_pre_hook(lambda _, args: seen.add(len(args[0])))
    assert_steps_alike(model, reference, batch_of())
    assert seen == {2}


@pytest.mark.parametrize("name", UNCUT)
def test_rows_that_interact_run_uncut(mesh, name):
    assert_steps_alike(*pair(Net(UNCUT[name]), *on_axis(mesh, "pp")), batch_of(), uncut="uncut")


def test_running_statistics_are_those_of_the_whole_batch(mesh):
    mesh, model = mesh_of(mesh.device_type, pp=2), Net(CUT["tokens"], lambda: nn.BatchNorm1d(LENGTH)).double()
    model, reference = pair(model, mesh, sw.plan(model, mesh, batch_of(), micro_batches=2))
    assert_steps_alike(model, reference, batch_of(), uncut="running statistics")
    for ours, theirs in zip(model.buffers(), reference.buffers(), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "interleaved", "zero_bubble", "zero_bubble_v"])
def test_any_number_of_rows_under_each_schedule(mesh, schedule):
    mesh = mesh_of(mesh.device_type, pp=2)
    model, reference = pair(Net(CUT["router"]), mesh, plan_for(mesh, schedule))
    for rows in (8, 5, 2, 1):
        assert_steps_alike(model, reference, [t[:rows] for t in batch_of()])
    batch = [t.to(mesh.device_type) for t in batch_of()]
    with torch.no_grad():
        assert_same(sw.step(model, *batch), reference(*batch))


@pytest.mark.mesh((4,))
@pytest.mark.parametrize("axis", ["dp", "tp"])
def test_with_other_parallelism(mesh, axis):
    mesh = mesh_of(mesh.device_type, pp=2, **{axis: 2})
    plan = plan_for(mesh, inputs="S0" if axis == "dp" else "R")
    options = {"inputs": "R,S0"} if axis == "dp" else {}

    def own(tensor):
        return tensor.tensor_split(2)[mesh.get_local_rank(axis)] if options else tensor

    for name in ("class_weights", "masked", "router"):
        model, reference = pair(Net(CUT[name]), mesh, plan, **options)
        for rows in (8, 3):
            assert_steps_alike(model, reference, [t[:rows] for t in batch_of()], own=own)


def test_attention_over_a_split_sequence_is_cut(mesh):
    model, batch = Transformer(depth=1), tokens()
    plan = sw.plan(model, mesh, batch, inputs="S1", pinned={"*": "F0"}, micro_batches=2)
    assert_steps_alike(*pair(model, mesh, plan), batch)


def test_an_argument_that_is_as_long_as_the_batch_by_chance(mesh):
    mesh, model = mesh_of(mesh.device_type, pp=2), Net(lambda m, z, y, w: entropy(z, y, weight=w)).double()
    batch = (*batch_of(CLASSES), torch.rand(CLASSES, dtype=torch.float64))
    assert_steps_alike(*pair(model, mesh, sw.plan(model, mesh, batch, micro_batches=CLASSES)), batch)


def by_document(m, z, y, ends):
    document = torch.bucketize(torch.arange(len(z), device=z.device), ends, right=True)
    return (z.sum((1, 2)) * (document == 0)).mean()


@pytest.mark.parametrize("extra", ["ends", "flat"])
def test_an_argument_that_cannot_be_cut_is_refused_by_its_name(mesh, extra):
    loss = by_document if extra == "ends" else lambda m, z, y, flat: entropy(z, flat)
    model, _ = pair(Net(loss), *on_axis(mesh, "pp"))
    x, y = (t.to(mesh.device_type) for t in batch_of())
    with pytest.raises(ValueError, match=r"extra cannot be cut .* micro_batches=1"):
        sw.step(model, x, y, y.new_tensor([5, 8]) if loss is by_document else y.flatten())
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("axis", ["pp", "dp"])
def test_a_loss_that_changes_between_steps(mesh, axis):
    def loss(m, z, y, _):
        first = masked(z, y.masked_fill(y == m.skipped, -100)) + m.share / len(z) * z.sum()
        return first + z.square().sum() if m.share > 1 else first

    model, reference = pair(Net(loss), *on_axis(mesh, axis))
    for share, skipped in ((0, 0), (0.5, 0), (0.25, 2), (2, 3), (0.5, 0)):
        for own in (model, reference):
            own.share, own.skipped = share, skipped
        assert_steps_alike(model, reference, batch_of())


def test_a_later_micro_batch_that_strays_or_raises_leaves_no_gradient(mesh):
    def loss(m, z, y, _):
        return entropy(z, y) + (z.mean() * 0 if next(m.strays) else 0)

    model, reference = pair(Net(loss), *on_axis(mesh, "dp"))
    model.strays = reference.strays = itertools.repeat(False)
    assert_steps_alike(model, reference, batch_of())
    model.strays = iter([False, True, *[False] * 6])
    assert_steps_alike(model, reference, batch_of())

    def fail(*_):
        if next(calls) == 2:
            raise KeyError("a bad row")

    model.strays, calls = reference.strays, itertools.count()
    with model.head.register_forward_hook(fail), pytest.raises(KeyError):
        sw.step(model, *(t.to(mesh.device_type) for t in batch_of()))
    assert_steps_alike(model, reference, batch_of())


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("stage", [0, 1])
def test_a_stage_raises_the_models_own_error_and_the_others_name_it(mesh, stage, in_backward):
    def fail(*_):
        if next(calls) == 2:
            raise KeyError("a bad row")

    def hook(_, __, output):
        output.register_hook(fail) if in_backward else fail()

    mesh, plan = on_axis(mesh, "pp")
    (model, reference), calls = pair(Net(CUT["tokens"]), mesh, plan), itertools.count()
    assert_steps_alike(model, reference, batch_of())
    kind, text = (KeyError, "") if mesh.get_local_rank() == stage else (ValueError, f"stage {stage} .*")
    with (
        model.blocks[2 * stage][0].register_forward_hook(hook),
        pytest.raises(kind, match=f"{text}a bad row"),
    ):
        sw.step(model, *(t.to(mesh.device_type) for t in batch_of()))
    assert_steps_alike(model, reference, batch_of())


@pytest.mark.parametrize("words", ["R", "F0"])
def test_an_uncut_step_that_fails_in_backward_leaves_the_gradients(mesh, words):
    def fail(_):
        raise KeyError("a bad row")

    def hook(_, __, output):
        output.register_hook(fail)

    def own(tensor):
        return tensor.chunk(2)[mesh.get_local_rank()].to(mesh.device_type)

    model, reference = pair(Net(CUT["tokens"]), mesh, {"*": words}, inputs="S0")
    for _ in range(2):
        before = [p.grad for p in model.parameters()]
        with model.blocks[1].register_forward_hook(hook), pytest.raises(KeyError):
            sw.step(model, *map(own, batch_of()))
        assert all(p.grad is earlier for p, earlier in zip(model.parameters(), before, strict=True))
        assert_steps_alike(model, reference, batch_of(), own=own)


def test_uncut_steps_that_accumulate_sum_their_gradients_once(mesh):
    def traffic(run):
        model, _ = pair(Net(CUT["tokens"]), mesh, {}, inputs="S0")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            with sw.traffic() as log:
                for _ in range(3):
                    run(model, *(t.to(mesh.device_type) for t in batch_of()))
                optimizer.step()
            optimizer.zero_grad()
        return log.bytes

    def by_hand(model, *batch):
        (loss := model(*batch)).backward()
        sw.full(loss.detach())

    assert traffic(sw.step) == traffic(by_hand)


def test_under_autocast_the_batch_is_cut_and_every_weight_learns(mesh):
    model, reference = (own.float() for own in pair(Net(CUT["root"]), *on_axis(mesh, "dp")))
    x, y = (t.to(mesh.device_type) for t in batch_of())
    with warnings.catch_warnings(), torch.autocast(mesh.device_type):
        warnings.filterwarnings("error", ".*uncut")
        got, want = sw.step(model, x.float(), y), reference(x.float(), y)
    want.backward()
    assert_same(got, want, tolerance=0.02)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad, tolerance=0.01)


@pytest.mark.parametrize("axis", ["pp", "dp"])
def test_inputs_get_their_gradient(mesh, axis):
    model, reference = pair(Net(lambda m, z, y, x: masked(z * x[..., :1], y)), *on_axis(mesh, axis))
    x, y = (t.to(mesh.device_type) for t in batch_of())
    ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    sw.step(model, ours.exp(), y, ours)
    reference(theirs.exp(), y, theirs).backward()
    assert_same(ours.grad, theirs.grad)


def test_an_earlier_stages_output_without_a_gradient_travels_and_its_parameter_is_refused(mesh):
    class Skipping(Net):
        def forward(self, x, y):
            seen = [x := block(x) for block in self.blocks]
            return (self.head(x).sum(-1) * self.loss(self, seen).argmax(-1)).mean()

    assert_steps_alike(*pair(Skipping(lambda _, seen: seen[0]), *on_axis(mesh, "pp")), batch_of())
    model, _ = pair(Skipping(lambda m, _: m.blocks[0][0].bias), *on_axis(mesh, "pp"))
    with pytest.raises(ValueError, match=r"stage 1 .* reads blocks.0.0.bias"):
        sw.step(model, *(t.to(mesh.device_type) for t in batch_of()))


class Experts(nn.Module):
    """Hands its router's loss out in the given way."""

    def __init__(self, way):
        super().__init__()
        self.way, self.router = way, nn.Linear(4, CLASSES)
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(CLASSES))

    def forward(self, x, losses):
        scores = self.router(x)
        tokens, (share, chosen) = x.flatten(0, 1), scores.flatten(0, 1).softmax(-1).topk(2)
        mixed = torch.zeros_like(tokens)
        for k, expert in enumerate(self.experts):
            token, rank = torch.where(chosen == k)
            mixed.index_add_(0, token, expert(tokens[token]) * share[token, rank, None])
        loss = routed(scores)
        if self.way == "attribute":
            self.loss = loss
        elif self.way == "list":
            losses.append(loss)
        return mixed.view_as(x), loss if self.way == "output" else None


class Routed(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.blocks = way, nn.ModuleList(Experts(way) for _ in range(4))

    def forward(self, x):
        losses = []
        for block in self.blocks:
            x, loss = block(x, losses)
            losses += {"attribute": [getattr(block, "loss", None)], "output": [loss], "list": []}[self.way]
        return x.square().mean() + sum(losses)


@pytest.mark.parametrize("way", ["attribute", "output", "list"])
def test_routers_losses_reach_the_last_stage(mesh, way):
    mesh, x = mesh_of(mesh.device_type, pp=2), batch_of()[0]
    document = sw.plan(Routed(way.replace("list", "output")).double(), mesh, x, micro_batches=2).to_dict()
    assert [block["stage"] for block in document["blocks"]] == [0, 0, 1, 1]
    for k, block in enumerate(document["blocks"]):
        block["stage"] = k
    model, reference = pair(Routed(way), mesh, sw.Plan(document | {"schedule": "interleaved"}))
    assert_steps_alike(model, reference, [x], uncut="take turns" if way == "list" else None)


def test_stages_draw_their_own_masks_and_share_all_other_draws(mesh):
    class Noisy(Net):
        def forward(self, x, y):
            self.noises.append(noise := torch.rand_like(x))
            return super().forward(noise, y)

    model, _ = pair(Noisy(CUT["tokens"], nn.Dropout), *on_axis(mesh, "pp"))
    batch, model.noises, masks = [t.to(mesh.device_type) for t in batch_of()], [], []
    sw.step(model, *batch)
    with contextlib.ExitStack() as hooks:
        for block in model.blocks:
            hooks.enter_context(
                block[1].register_forward_hook(lambda *call: masks.append(sw.full(call[2]) == 0))
            )
        sw.step(model, *batch)
        sw.step(model, *batch)
    masks = [str(mask.tolist()) for mask in masks]
    noises, ranks = [str(sw.full(noise).tolist()) for noise in model.noises], [None, None]
    after = torch.rand(1).item(), torch.rand(1, device=mesh.device_type).item()
    dist.all_gather_object(ranks, (noises, after, masks))
    assert ranks[0][:2] == ranks[1][:2] and len(set(noises)) == 12
    assert len({*ranks[0][2], *ranks[1][2]}) == 32

    model.eval().forward = functools.partial(Net.forward, model)
    state = torch.get_rng_state()
    sw.step(model, *batch)
    assert torch.get_rng_state().equal(state)


GROUPS_IN_FLOAT32 = pytest.mark.skipif(
    torch.__version__ < "2.12", reason="without data, torch 2.11 multiplies groups only in bfloat16"
)


@pytest.mark.parametrize("axis", ["pp", "dp"])
@pytest.mark.parametrize("kind", ["Llama", pytest.param("Mixtral", marks=GROUPS_IN_FLOAT32)])
def test_transformers_on_padded_text(mesh, kind, axis):
    options = {"output_router_logits": True, "router_aux_loss_coef": 0.5} if kind == "Mixtral" else {}
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "use_cache": False}
    mesh, model = (
        mesh_of(mesh.device_type, **{axis: 2}),
        transformer(f"{kind}ForCausalLM", **sizes, **options),
    )
    ids = torch.randint(1, 60, (4, 6))
    mask = torch.arange(6) < torch.tensor([6, 4, 1, 6])[:, None]
    batch = {"input_ids": ids, "labels": ids.masked_fill(~mask, -100), "attention_mask": mask.long()}
    reference = copy.deepcopy(model.to(mesh.device_type))
    sw.parallelize(model, mesh, sw.plan(model, mesh, kwargs=batch, micro_batches=4 if axis == "pp" else 2))
    assert_steps_alike(model, reference, kwargs=batch)
    del batch["attention_mask"]
    assert_steps_alike(model, reference, kwargs=batch | {"num_items_in_batch": torch.tensor(13)})
