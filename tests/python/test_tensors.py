"""The sharded tensor itself: making, moving and reading one, and PyTorch's modes around it."""

import copy
import itertools
import json
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from shardwright._core import library as _library
from support import assert_same, check, randn, strict


def on(mesh, *shape):
    return randn(*shape).to(mesh.device_type)


@pytest.mark.mesh((3,), (2, 2))
def test_resharding_between_any_two_layouts(mesh):
    words = ["R", "P", "S0", "S1", "F0"] + ["S1/2"] * (mesh.ndim == 1)
    layouts = [",".join(choice) for choice in itertools.product(words, repeat=mesh.ndim)]
    whole = on(mesh, 2, 10)
    for source, target in itertools.product(layouts, repeat=2):
        moved = sw.reshard(sw.shard(whole, mesh, source), target)
        if "P" not in target:
            assert torch.equal(sw.local(moved), whole[sw.local_slices(whole.shape, mesh, target)])
        assert_same(moved, whole, f"{source} to {target}")


@pytest.mark.mesh((3,))
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float16", "bfloat16", "complex64"])
def test_every_dtype_travels(mesh, dtype):
    whole = torch.randint(3, (5, 4), device=mesh.device_type).to(getattr(torch, dtype))
    for placements in ("S0", "P"):
        assert torch.equal(sw.full(sw.reshard(sw.shard(whole, mesh, placements), "S1")), whole)


@pytest.mark.mesh((3,))
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "complex64", "int64"])
def test_arithmetic_with_a_number_gives_the_same_bits(mesh, dtype):
    whole = (9 * on(mesh, 3, 32)).to(getattr(torch, dtype))
    names = ["add", "sub", "mul", "div"] + ["add_", "sub_", "mul_", "div_"] * (dtype != "int64")
    numbers = [0.1, -0.0, 1 - 1e-9, 1e-50, 1e300, 2**24 + 1]
    for name, number, placements in itertools.product(names, numbers, ["S0", "R"]):
        got = getattr(sw.shard(whole.clone(), mesh, placements), name)(number)
        wanted = getattr(whole.clone(), name)(number)
        torch.testing.assert_close(sw.full(got), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.mesh((3,), (2, 2))
@pytest.mark.parametrize("length", [1, 1024, 1025])
def test_small_and_large_gathers_keep_the_ranks_in_order(mesh, length):
    whole = on(mesh, mesh.size(), length)
    assert torch.equal(sw.full(sw.shard(whole, mesh, ["S0"] * mesh.ndim)), whole)


@pytest.mark.cpu_only
@pytest.mark.mesh((3,))
def test_half_precision_sums_accumulate_in_float32(mesh):
    piece = torch.full(
        (6,), [256.0, 1.0, 1.0][dist.get_rank()], dtype=torch.bfloat16, device=mesh.device_type
    )
    assert sw.full(sw.from_local(piece, mesh, "P")).tolist() == [258.0] * 6


@pytest.mark.mesh((2, 2))
def test_printing_never_communicates(mesh):
    from torch.distributed.tensor import Partial, Replicate, Shard

    whole = torch.zeros(8, 4, device=mesh.device_type)
    x, pending = sw.shard(whole, mesh, [Shard(0), Shard(-1)]), sw.shard(whole, mesh, [Replicate(), Partial()])
    total = x.sum()
    with sw.traffic() as log:
        assert (repr(x), sw.placements(x)) == ("float32[8@dp,4@tp]", "S0,S1")
        assert repr(pending) == "float32[8,4]{sum:tp}"
        assert (repr(total), f"{total:.1f}", total.item()) == ("float32[] = 0.0", "0.0", 0)
    assert len(log) == 0


@pytest.mark.mesh((3,))
def test_pieces_of_any_length_form_a_tensor(mesh):
    whole = on(mesh, 5, 2)
    piece = whole.tensor_split([4, 4])[dist.get_rank()].clone().requires_grad_()
    x = sw.from_local(piece, mesh, "S0")
    assert_same(x, whole)
    x.square().mean().backward()
    assert_same(piece.grad, piece.detach() / 5)


def test_local_shares_memory_and_plain_tensors_pass(mesh):
    whole = on(mesh, 4, 2)
    x = sw.shard(whole, mesh, "S0")
    row = x[3]
    sw.local(x).mul_(2)
    assert_same(row, whole[3] * 2)
    assert sw.local(whole) is whole
    assert sw.full(whole) is whole


def test_python_reads_give_the_whole(mesh):
    whole = on(mesh, 4, 2)
    x = sw.shard(whole, mesh, "S0")
    assert x.tolist() == whole.tolist()
    assert (x.cpu().numpy() == whole.cpu().numpy()).all()
    assert x.new_tensor([1.0]).dtype == torch.float64
    twin = copy.deepcopy(x)
    x.zero_()
    assert sw.placements(twin) == "S0"
    assert_same(twin, whole)


def test_assigning_a_scalar_tensor(mesh):
    def program(x, value):
        y, table = x.clone(), torch.zeros(2, 2, dtype=x.dtype, device=x.device)
        y[1:, 2] = value
        table[0, 1] = x.sum()
        return y, table

    check(program, mesh, (randn(4, 3), "S0"), (randn(), None))


def test_out_arguments(mesh):
    def program(a, b, out):
        fresh, values, indices = a.new_empty(0), a.new_empty(0), a.new_empty(0, dtype=torch.int64)
        plain = torch.empty(4, 4, dtype=a.dtype, device=a.device)
        assert torch.mm(a, b, out=out) is out
        torch.add(a, 1, out=fresh)
        torch.max(a, 1, out=(values, indices))
        torch.mm(a, b, out=plain)
        return out, fresh, values, indices, plain

    strict()
    check(program, mesh, (randn(4, 6), "S1"), (randn(6, 4), "S0"), (randn(4, 4), "S0"), grad=False)


def test_reshaping_in_place_leaves_aliases_alone(mesh):
    def program(x):
        y = x.clone()
        alias = y.detach()
        return y.t_().unsqueeze_(0), alias

    check(program, mesh, (randn(4, 3), "S0"))


def test_a_pending_sum_is_paid_once(mesh):
    y = sw.shard(on(mesh, 4, 6), mesh, "S1") @ sw.shard(on(mesh, 6, 4), mesh, "S0")
    view = y.t()
    with sw.traffic() as log:
        y.tanh(), view.exp(), y.detach().norm()
    assert [(event.kind, event.axis, event.bytes, event.op) for event in log] == [
        ("all_reduce", "tp", 128, "aten::tanh")
    ]


def test_the_bias_joins_inside_one_ranks_product(mesh):
    x, weight = (sw.shard(on(mesh, 3, 4), mesh, "S1") for _ in range(2))
    bias = on(mesh, 3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = F.linear(x, weight, bias)
    assert not [event.name for event in profile.events() if event.name in ("aten::add", "aten::add_")]
    assert_same(sw.local(y), F.linear(sw.local(x), sw.local(weight), bias if dist.get_rank() == 0 else None))


def mlp(x, up, down):
    return F.linear(F.dropout(F.gelu(F.linear(x, up)), 0.2), down)


def mlp_operands():
    return (torch.randn(5, 4), None), (torch.randn(6, 4), "S0"), (torch.randn(4, 6), "S1")


def test_autocast(mesh):
    program = torch.autocast(mesh.device_type, torch.bfloat16)(mlp)
    assert check(program, mesh, *mlp_operands(), tolerance=5e-2).results[0].dtype == torch.bfloat16


def test_inference_mode(mesh):
    strict()
    check(
        torch.inference_mode()(lambda *operands: mlp(*operands)[1:].add_(1)),
        mesh,
        *mlp_operands(),
        grad=False,
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(mesh, reentrant):
    check(lambda *operands: checkpoint(mlp, *operands, use_reentrant=reentrant), mesh, *mlp_operands())


UNDER_A_MODE = """
import torch, shardwright as sw
from torch.utils.flop_counter import FlopCounterMode

x = sw.shard(torch.ones(8, 8), sw.virtual_mesh(tp=2), "S0")
torch.manual_seed(0)
with FlopCounterMode(display=False):
    got = torch.dropout(x, 0.5, True)
torch.manual_seed(0)
assert torch.equal(sw.local(got), torch.dropout(torch.ones(8, 8), 0.5, True)[:4])
"""


def test_operators_may_have_their_first_use_under_a_dispatch_mode():
    done = subprocess.run([sys.executable, "-c", UNDER_A_MODE], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_double_backward(mesh):
    def program(x, up, down):
        return torch.autograd.grad(mlp(x, up, down).softmax(0).square().sum(), (x, up), create_graph=True)

    check(program, mesh, *mlp_operands())


def test_torchscript(mesh):
    source = """
def regroup(x, mesh: str):
    y = torch.ops.shardwright.shard(x, mesh, "S0").softmax(0)
    return torch.ops.shardwright.full(torch.ops.shardwright.reshard(y, "S1"))
"""
    whole = on(mesh, 4, 6)
    regroup = torch.jit.CompilationUnit(source).regroup
    for _ in range(4):  # TorchScript optimises a function after a few calls.
        assert_same(regroup(whole, sw.mesh_name(mesh)), whole.softmax(0))


@pytest.mark.parametrize("name", ["rand_like", "randn_like", "bernoulli", "normal", "poisson"])
def test_random_numbers_are_one_devices(mesh, name):
    def program(x):
        return getattr(torch, name)(x.t().sigmoid()), torch.rand(3, device=x.device)

    check(program, mesh, (randn(7, 9), "S1"), grad=False)


def test_the_fallback_warns_once_and_strict_mode_forbids_it(mesh):
    library = torch.library.Library("fallback_test", "FRAGMENT")
    library.define(f"middle_{mesh.device_type}(Tensor x) -> Tensor")
    library.impl(f"middle_{mesh.device_type}", lambda x: x.median(0).values, "CompositeExplicitAutograd")
    middle = getattr(torch.ops.fallback_test, f"middle_{mesh.device_type}")
    whole = on(mesh, 5, 2)
    x = sw.shard(whole, mesh, "S0")

    # In torch 2.11, a warning under a bare call of torch.ops goes to stderr instead of to Python.
    class Middle(torch.autograd.Function):
        forward = staticmethod(lambda _, tensor: middle(tensor))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(Middle.apply(x), middle(whole))
        Middle.apply(x)
    assert ["gathering 80 bytes" in str(warning.message) for warning in caught] == [True]
    strict()
    with pytest.raises(RuntimeError, match=r"fallback_test::middle.*SHARDWRIGHT_STRICT"):
        middle(x)


@pytest.mark.parametrize(
    "program",
    [
        "x @ x",
        "x + x.t()",
        "x.view(5, 5)",
        "x.sum(2)",
        "x[6]",
        "torch.cat([x, x.t()])",
        "F.layer_norm(x, (5,))",
        "F.conv1d(x[None], x.new_ones(1, 6, 5))",
        "F.max_pool2d(x[None], 7)",
        "x.roll((1, 2), 0)",
        "x.topk(7, 0)",
        "x.long().mean()",
    ],
)
def test_errors_read_as_on_one_device(mesh, program):
    whole = on(mesh, 6, 4)
    messages = []
    for x in (whole, sw.shard(whole, mesh, "S0")):
        with sw.traffic() as log, pytest.raises((RuntimeError, IndexError)) as error:
            eval(program, {"torch": torch, "F": F, "x": x})
        messages.append(str(error.value))
    assert messages[0] == messages[1]
    assert len(log) == 0


@pytest.mark.cpu_only  # On a GPU it ends the process, as on one device.
def test_a_bad_target_on_one_rank_raises_on_all(mesh):
    logits, targets = (sw.shard(t, mesh, "S0") for t in (randn(4, 3), torch.tensor([0, 1, 2, 3])))
    with pytest.raises(IndexError, match="out of bounds"):
        F.cross_entropy(logits, targets)


@pytest.mark.parametrize(
    ("placements", "message"),
    [
        ("Q", "is no placement"),
        ("S2", "out of range"),
        ("S0,R", "one placement per axis"),
        ("S0/4", "groups"),
    ],
)
def test_bad_placements(mesh, placements, message):
    with pytest.raises(RuntimeError, match=message):
        sw.shard(on(mesh, 6, 4), mesh, placements)


def test_bad_meshes(mesh):
    with pytest.raises(ValueError, match="needs 6 ranks, but the job has 2"):
        sw.mesh(dp=2, tp=3)
    with pytest.raises(ValueError, match="positive whole sizes"):
        sw.mesh(dp=0)
    other = sw.mesh(device=mesh.device_type, a=-1, b=1)
    with pytest.raises(RuntimeError, match="different meshes"):
        sw.shard(on(mesh, 4), mesh, "S0") + sw.shard(on(mesh, 4), other, "S0,R")


def test_bad_pieces(mesh):
    rank = dist.get_rank()
    with pytest.raises(RuntimeError, match="form no tensor"):
        sw.from_local(on(mesh, 2, 3 + rank), mesh, "S0")
    with pytest.raises(RuntimeError, match="values differ"):
        sw.from_local(on(mesh, 2, 3) + rank, mesh, "R")
    # Once several streams are in use, torch 2.11 refuses in its own words.
    has_ours = mesh.device_type == "cpu" or torch.__version__ >= "2.12"
    with pytest.raises(RuntimeError, match=r"sw\.local_map" if has_ours else "data pointer"):
        sw.shard(on(mesh, 4), mesh, "S0").data_ptr()


def test_a_library_built_for_another_torch(tmp_path, monkeypatch):
    built = json.loads(_library.installed_file("built_with.json").read_text())
    (tmp_path / "built_with.json").write_text(json.dumps(built | {"torch": "1.0.0"}))
    monkeypatch.setattr(_library, "installed_file", tmp_path.joinpath)
    with pytest.raises(ImportError, match=r"built for torch 1\.0\.0.*make build"):
        _library.check_torch()


def test_a_resharded_copy_is_its_own(mesh):
    whole = on(mesh, 4, 6)
    x = sw.shard(whole, mesh, "S0")
    first = sw.reshard(x, "R").mul_(5)
    assert_same(sw.reshard(x, "R"), whole)
    sw.reshard(x, "R").zero_()
    assert_same(first, whole * 5)


def test_a_write_to_the_given_piece_is_noticed(mesh):
    piece = torch.ones(2, 3, device=mesh.device_type)
    x = sw.from_local(piece, mesh, "S0")
    row = x[3]
    sw.reshard(x, "R")
    piece.mul_(2)
    assert (sw.reshard(x, "R").sum().item(), row.sum().item()) == (24, 6)
    with pytest.raises(ValueError, match="read-only"):
        x.cpu().numpy()[0] = 1


@pytest.mark.parametrize("placements", ["S0", "S1"])
def test_sampling_is_one_devices_without_a_gather(mesh, placements):
    strict()
    check(
        lambda x: [x.softmax(1).multinomial(n) for n in (1, 3)], mesh, (randn(5, 30), placements), grad=False
    )
    with pytest.raises(RuntimeError, match="element < 0"):
        sw.shard(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), mesh, placements).multinomial(1)


def test_a_half_precision_sum_travels_before_it_is_widened(mesh):
    pending = sw.shard(on(mesh, 64).bfloat16(), mesh, "P")
    with sw.traffic() as log:
        pending.float().tanh()
    assert log.bytes == 128
