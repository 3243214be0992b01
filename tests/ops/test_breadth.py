"""Each family of operators keeps the split of a dim that it does not touch, and is right on those it does."""

import pytest
import torch
import torch.nn.functional as F

import shardwright as sw
from support import assert_same, check, randn, strict

# On x[5,4,4], with i[5,4,4] in 0..3, p a permutation of 4, and s = x @ x.mT + 1 positive definite.
PROGRAMS = """
x[:, p]; x[:, p, p]; x[:, :, p > 1]; x.gather(2, i); x.index_select(1, p); x.take_along_dim(i, 1)
x.scatter_add(1, i, x); x.scatter(2, i, 1.0); x.scatter_reduce(1, i, x, "amax"); x.index_add(1, p, x)
x.index_copy(2, p, x); x.index_fill(1, p[:2], 3); torch.ops.aten.index_put(x, [None, p], x, True)
x.masked_fill(i > 1, 2); x.slice_scatter(x[:, :2], 1, 2); x.select_scatter(x[:, 0], 2, 1)
x.sort(1); x.topk(2); x.kthvalue(2); x.median(2); x.cummax(1); x.cumprod(2); x.aminmax(dim=1)[0].detach()
torch.var_mean(x, (1, 2)); x.std(1); x.norm(3, dim=1); x.argmin(2); x.nansum(1); (i > 0).all(1)
torch.searchsorted(x.sort().values.detach(), x.detach()); torch.bucketize(i, p.sort().values)
x.diagonal(1, 1, 2); x.diag_embed(); x.triu(1); x.rot90(1, (1, 2)); F.glu(x); x.renorm(2, 0, 1.0)
torch.linalg.cholesky_ex(s)[0]; torch.linalg.inv_ex(s)[0]; torch.linalg.solve_ex(s, x)[0]; s.det()
s.slogdet()
torch.linalg.qr(x); torch.linalg.svdvals(x); torch.linalg.eigvalsh(s); torch.linalg.lu(x); x.matrix_exp()
torch.linalg.solve_triangular(s, x, upper=True); torch.linalg.cross(x[..., :3], s[..., 1:]); torch.cdist(x, s)
torch.fft.fft(x); torch.fft.rfft2(x); torch.fft.irfft(x, dim=1)
torch.view_as_complex(x[..., :2].contiguous())
x.baddbmm(x, s); F.bilinear(x[:, 0], x[:, 1], s.new_ones(3, 4, 4)); x.double().view(torch.int64)
F.pixel_shuffle(x[..., None], 2); F.pixel_unshuffle(x[:, None], 2); F.channel_shuffle(x, 2)
F.adaptive_max_pool1d(x, 3); F.unfold(x[:, None], 2); F.fold(x, 3, 2); F.instance_norm(x); F.rms_norm(x, (4,))
F.grid_sample(x[:, None], s.view(5, 4, 2, 2).tanh(), align_corners=False); F.prelu(x, x.new_ones(1) / 3)
F.smooth_l1_loss(x, s, reduction="none"); F.nll_loss(x, i[:, 0], reduction="none"); F.logsigmoid(x)
F.multi_margin_loss(x[:, 0], i[:, 0, 0], reduction="none"); torch._foreach_mul([x, s], [s, x])
"""
REDUCED = """
F.mse_loss(x, s); F.huber_loss(x, s, reduction="sum"); F.binary_cross_entropy_with_logits(x, s.sigmoid())
F.binary_cross_entropy(x.sigmoid(), s.sigmoid().detach()); F.soft_margin_loss(x, s.sign().detach())
F.cross_entropy(x, i[:, 0], x.new_tensor([1, 2, 3, 4]), ignore_index=1, label_smoothing=0.1)
F.embedding_bag(p, x[:, 0], p.new_tensor([0, 1]), mode="max"); x.detach().histc(3, -1, 1)
F.embedding_bag(p, x[:, 0], p.new_tensor([0, 1]), mode="sum", per_sample_weights=s[0, 0])
F.multi_margin_loss(x[:, 0], i[:, 0, 0]); x.dist(s); x[0].trace(); torch._foreach_norm([x, s, x[:1]])
x.index_fill(0, p[:2], 1); x[x > 0]; x.index_put((x > 0,), x.new_ones(()))
x.tensor_split(i[0, 0].sort()[0].cpu())
"""


def listed(text):
    return [program for line in text.strip().splitlines() for program in line.split("; ")]


def run(program, mesh, placements):
    x = randn(5, 4, 4)
    operands = [(tensor, placements) for tensor in (x, x @ x.mT + torch.eye(4), torch.randint(4, (5, 4, 4)))]

    def evaluate(x, s, i):
        p = torch.tensor([2, 0, 3, 1], device=x.device)
        return eval(program, {"torch": torch, "F": F, "x": x, "s": s, "i": i, "p": p})

    return check(evaluate, mesh, *operands, tolerance=1e-7)


@pytest.mark.mesh((4,))
@pytest.mark.parametrize("program", listed(PROGRAMS))
def test_a_split_batch_costs_nothing(mesh, program):
    strict()
    outcome = run(program, mesh, "S0")
    assert len(outcome.forward) == 0, outcome.forward
    assert sw.placements(outcome.results[0]) == "S0"


@pytest.mark.mesh((3,))
@pytest.mark.parametrize("program", listed(PROGRAMS + REDUCED.lstrip()))
def test_any_other_layout_is_right(mesh, program):
    for placements in ("S0", "S1", "S2", "P"):
        run(program, mesh, placements)


def test_variance_is_stable_far_from_zero(mesh):
    x = (randn(64, 3) + 1e4).float().to(mesh.device_type)
    assert_same(sw.shard(x, mesh, "S0").var(0).double(), x.double().var(0), tolerance=1e-3)


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("placements", ["S0,S2", "S1,S0", "S2,S2"])
@pytest.mark.parametrize("kind", ["BatchNorm1d", "InstanceNorm1d"])
def test_running_statistics(mesh, kind, placements):
    strict()

    def program(x):
        norm = getattr(torch.nn, kind)(3, affine=True, track_running_stats=True).to(x.device, x.dtype)
        return norm(x), norm(x * 2), norm.eval()(x), norm.running_mean, norm.running_var

    check(program, mesh, (randn(3, 3, 7), placements))


def test_extremes_treat_ties_and_nan_as_one_device_does(mesh):
    x = torch.tensor(
        [[1, 5, 5, 5], [1, 2, torch.nan, torch.nan], [-torch.inf] * 4, [-torch.inf, -torch.inf, 0, 1]]
    )
    check(lambda x: (x.max(1), x.argmin(1), x.softmax(1), x.logsumexp(1)), mesh, (x, "S1"), grad=False)


def test_an_overflow_on_one_rank_is_found_on_all(mesh):
    gradient = sw.shard(torch.tensor([2.0, torch.inf], device=mesh.device_type), mesh, "S0")
    found, inverse = torch.tensor([[0.0], [0.5]], device=mesh.device_type)
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], found, inverse)
    assert (found.item(), gradient.tolist()) == (1, [1, torch.inf])


def shift_right(x):
    shifted = x.new_zeros(4, 7, 2)
    shifted[:, 1:] = x
    return shifted


def test_fresh_tensors_keep_a_split_batch(mesh):
    for program in (shift_right, torch.fft.rfft2):
        outcome = check(program, mesh, (randn(4, 6, 2), "S0"))
        assert (len(outcome.forward), len(outcome.backward)) == (0, 0)


def test_packed_sequences(mesh):
    def program(x, lengths):
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False)
        gru = torch.nn.GRU(2, 3).to(x.device, x.dtype)
        return torch.nn.utils.rnn.pad_packed_sequence(gru(packed)[0], True)[0]

    check(program, mesh, (randn(3, 4, 2), "S0"), (torch.tensor([2, 4, 1]), "S0"))


class Evaluates(torch.nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program, self.weight = program, torch.nn.Parameter(randn(5, 4, 4))

    def forward(self, i, p):
        x = self.weight * 1
        scope = {"torch": torch, "F": F, "x": x, "s": x @ x.mT + torch.eye(4), "i": i, "p": p}
        result = eval(self.program, scope)
        first = result[0] if isinstance(result, tuple | list) else result
        return (first * first * 1).abs().sum()


# A mask is priced as a gather, since its values are unknown. The plugin differentiates rfft by other steps
# than the ones that the planner captures.
@pytest.mark.filterwarnings("ignore:.*has no sharding rule")
@pytest.mark.parametrize("program", [p for p in listed(PROGRAMS) if ">" not in p and ".rfft" not in p])
def test_the_planner_predicts_the_traffic(program):
    meshes = [sw.virtual_mesh(x=2, rank=rank) for rank in range(2)]
    batch = torch.randint(4, (5, 4, 4)), torch.randperm(4)
    options = {"inputs": "R", "pinned": {"weight": "S1"}, "recompute": False}
    plan, received = sw.plan(Evaluates(program), meshes[0], batch, **options), []
    for mesh in meshes:
        model = sw.parallelize(Evaluates(program), mesh, plan)
        for _ in range(2):
            with sw.traffic() as log:
                if (loss := model(*batch)).requires_grad:
                    loss.backward()
        received.append(log.bytes)
    assert plan.predicted.traffic_bytes == pytest.approx(max(received), rel=0.02)
