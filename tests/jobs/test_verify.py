"""sw.verify names the module at fault, and leaves no trace. test_verify_passes.py has the right models."""

import functools

import pytest
import torch
import torch.distributed as dist
from tiny import NET_PLANS, Net, assert_equal, transformer, wholes
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw


@torch.library.custom_op("verify_test::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(-1, keepdim=True)


centre.register_autograd(lambda _, gradient: centre(gradient))


def on_columns(function):
    return sw.local_map(function, ["S1"], ["S1"])


class Backwards(torch.autograd.Function):
    """The identity, with `change` as its backward."""

    @staticmethod
    def forward(context, x, change):
        context.change = change
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return context.change(gradient), None


class InPlace(Backwards):
    @staticmethod
    def forward(context, x, change):
        context.change = change
        context.mark_dirty(x)
        return x.mul_(2)


def cut_softmax(x):
    return on_columns(lambda x: x.softmax(-1))(x)


def skewed(factor):
    """Too large by `factor` on shards."""
    return lambda x: x * factor if sw.is_sharded(x) else x


def last_rank_errs(x):
    return x * (1.5 if dist.get_rank() == dist.get_world_size() - 1 else 1)


def by_wrong_rule(x):
    sw.register_rule(centre, "a b -> a b")
    return centre(x)


def one_element(x):
    x = x.clone()
    x[1, 2] += sw.is_sharded(x)
    return x


def ignoring_the_result(x):
    InPlace.apply(x, cut_softmax)
    return x


#: Each gets the activation and a parameter. True where only backward is wrong.
FAULTS = {
    "local_map": (lambda x, w: cut_softmax(x), False),
    "rule": (lambda x, w: by_wrong_rule(x), False),
    "kernel on one rank": (lambda x, w: on_columns(last_rank_errs)(x), False),
    "replicas": (lambda x, w: sw.local_map(last_rank_errs, ["R"], ["R"])(x), False),
    "plain replicas": (lambda x, w: last_rank_errs(sw.full(x)), False),
    "shape": (lambda x, w: sw.local_map(torch.tanh, ["R"], ["S0"])(x), False),
    "one element": (lambda x, w: one_element(x), False),
    "NaN": (lambda x, w: skewed(torch.nan)(x), False),
    "own random numbers": (lambda x, w: on_columns(nn.functional.dropout)(x), False),
    "lost gradient": (lambda x, w: x.detach() if sw.is_sharded(x) else x, False),
    "backward": (lambda x, w: Backwards.apply(x, cut_softmax), True),
    "backward on one rank": (lambda x, w: on_columns(lambda x: Backwards.apply(x, last_rank_errs))(x), True),
    "backward in place": (lambda x, w: ignoring_the_result(x), True),
    "parameter": (lambda x, w: x * Backwards.apply(w, skewed(2)), True),
    "parameter on one rank": (lambda x, w: x * Backwards.apply(w, last_rank_errs), True),
}


class Part(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner, self.fault = inner or nn.Identity(), lambda x, w: x
        self.gain = nn.Parameter(torch.rand(12) + 0.5)

    def forward(self, x):
        return self.fault(self.inner(x), self.gain)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.part, self.down = nn.Linear(8, 12), Part(), nn.Linear(12, 8)
        self.recomputed = None

    def forward(self, x):
        def run(x):
            return self.down(self.part(self.up(x)).tanh())

        return run(x) if self.recomputed is None else checkpoint(run, x, use_reentrant=self.recomputed)


def stack(mesh, place, fault, dtype=torch.float32):
    """`place` is "" for the root, "inner.1" for code between blocks, or "inner.0.1.part" for a leaf."""
    torch.manual_seed(0)
    blocks = nn.Sequential(*(Block() for _ in range(2)))
    model = Part(nn.Sequential(blocks, Part(nn.Linear(8, 12)), nn.Tanh())).to(dtype)
    model.get_submodule(place).fault = fault
    words = {"*.up.*": "S0", "*.down.weight": "S1", "*.1.inner.*": "S0", "*gain": "S0"}
    sw.parallelize(model, mesh, {glob: "R," * (mesh.ndim - 1) + word for glob, word in words.items()})
    return model, torch.randn(6, 8, dtype=dtype)


def same_on_all_ranks(report):
    texts = [None] * dist.get_world_size()
    dist.all_gather_object(texts, str(report))
    return len(set(texts)) == 1


@pytest.mark.parametrize("kind", FAULTS)
def test_the_innermost_module_at_fault_is_named(mesh, kind):
    fault, backward = FAULTS[kind]
    for place in ("inner.0.1.part", *(("inner.1", "") if kind in ("local_map", "backward") else ())):
        report = sw.verify(*stack(mesh, place, fault))
        assert not report.ok and not report and report.first == place, report
        row = next(row for row in report.rows if row.module == place)
        assert row.forward.ok == backward and same_on_all_ranks(report), report
        assert str(report).endswith(f"is {place or '(model)'}: {report.cause}.")
        if kind in ("local_map", "rule", "backward", "parameter"):
            assert [row.module for row in report.rows if not row.ok] == [place], report


@pytest.mark.mesh((2, 2))
def test_the_rank_of_a_disagreeing_replica_is_named(mesh):
    report = sw.verify(
        *stack(mesh, "inner.1", lambda x, w: sw.local_map(last_rank_errs, ["R,R"], ["R,R"])(x))
    )
    assert report.first == "inner.1" and "on rank 3," in report.cause and same_on_all_ranks(report), report


@pytest.mark.parametrize(
    ("dtype", "error"), [("float64", 1e-8), ("float32", 1e-4), ("float16", 0.01), ("bfloat16", 0.05)]
)
def test_rounding_hides_no_small_fault(mesh, dtype, error):
    model, x = stack(mesh, "inner.0.1.part", lambda x, w: x, getattr(torch, dtype))
    assert (report := sw.verify(model, x)).ok, report
    model.inner[0][1].part.fault = lambda x, w: skewed(1 + error)(x)
    assert (report := sw.verify(model, x)).first == "inner.0.1.part", report


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_wrong_backward_is_found_in_a_recomputed_block(mesh, reentrant):
    model, x = stack(mesh, "inner.0.1.part", FAULTS["backward"][0])
    model.inner[0][1].recomputed = reentrant
    assert [row.module for row in sw.verify(model, x).rows if not row.ok] == ["inner.0.1.part"]


@pytest.mark.parametrize("place", ["inner.1", ""])
def test_each_holder_of_a_tied_weight_answers_for_itself(mesh, place):
    model, x = stack(mesh, "", lambda x, w: x * w)
    model.inner[1].gain, model.inner[1].fault = model.gain, model.fault
    model.get_submodule(place).fault = FAULTS["parameter"][0]
    assert (report := sw.verify(model, x)).first == place, report


@pytest.mark.cpu_only
def test_a_fault_that_only_the_compiled_model_has(mesh):
    model, x = stack(mesh, "inner.1", lambda x, w: x * 2 if torch.compiler.is_compiling() else x)
    assert sw.verify(model, x).ok
    report = sw.verify(sw.compile(model), x)
    assert report.first == "" and "compiled" in report.cause, report


def test_numbers_and_buffers_are_compared(mesh):
    model, x = stack(mesh, "", lambda x, w: (x, skewed(2)(x).sum().item()))
    assert "output[1] of the model" in sw.verify(model, x).cause
    model.register_buffer("total", torch.zeros((), device=mesh.device_type))
    model.fault = lambda x, w: (model.total.add_(sw.full(skewed(2)(x.detach()).sum())), x)[1]
    assert "buffer total" in sw.verify(model, x).cause


@pytest.mark.parametrize("raises", [False, True])
def test_nothing_changes(mesh, raises):
    torch.manual_seed(0)
    model = Net()
    model.embed.max_norm = 1.0
    sw.parallelize(model, mesh, NET_PLANS[0])
    ids, calls = torch.randint(11, (6,)), []
    model(ids).backward()
    with torch.no_grad():
        model.embed.weight.mul_(3)
    model.gain.register_post_accumulate_grad_hook(calls.append)
    if raises:
        model.head.register_forward_hook(lambda *_: 1 / 0)

    def state():
        tensors = wholes(model), [sw.full(p.grad) for p in model.parameters()], torch.get_rng_state()
        own = [(sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
        return tensors, own, [(id(p), id(p.grad), p._version) for p in model.parameters()]

    before = state()
    if raises:
        with pytest.raises(ZeroDivisionError):
            sw.verify(model, ids)
    else:
        assert (report := sw.verify(model, ids)).ok, report
    after = state()
    assert_equal(after[0], before[0])
    assert after[1:] == before[1:] and not calls


def test_the_next_steps_send_what_they_would_have(mesh):
    """The buckets have learnt that a step has two backward passes, and start their sums in the second."""

    def traffic_of_steps(verifies):
        torch.manual_seed(0)
        model, sent = sw.parallelize(nn.Linear(4, 4), mesh, inputs="S0"), []
        for step in range(5):
            for part in range(2):
                if verifies and (step, part) == (3, 1):
                    assert sw.verify(model, torch.ones(2, 4)).ok
                loss = model(torch.ones(2, 4)).sum()
                with sw.traffic() as log:
                    loss.backward()
                sent.append(log.bytes)
            sw.full(model.weight.grad)
            model.zero_grad()
        return sent

    plain = traffic_of_steps(False)
    assert plain[-1] and not plain[-2] and traffic_of_steps(True) == plain


def test_a_cache_among_the_arguments_stays(mesh):
    torch.manual_seed(0)
    model = transformer().eval()
    sw.parallelize(model, mesh, model.tp_plan)
    ids = torch.randint(67, (2, 6))
    with torch.no_grad():
        cache = model(ids, use_cache=True).past_key_values
        keys = [layer.keys for layer in cache.layers]
        assert (report := sw.verify(model, ids[:, :1], past_key_values=cache)).ok, report
    assert cache.get_seq_length() == 6 and all(a.keys is b for a, b in zip(cache.layers, keys, strict=True))


def peak_of(work, mesh):
    if mesh.device_type == "cpu":
        start = torch.ops.shardwright.cpu_tensor_bytes()[0]
        work()
        return torch.ops.shardwright.cpu_tensor_bytes()[1] - start
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - start


@pytest.mark.mesh((4,))
@pytest.mark.parametrize(("width", "rows"), [(256, 4), (16, 4096)], ids=["weights", "activations"])
def test_a_deeper_model_needs_only_its_shards_more(mesh, width, rows):
    """Four ranks each hold a quarter, so a whole copy of anything per block would show."""

    def peaks(depth):
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Linear(width, width, bias=False), nn.Tanh()) for _ in range(depth))
        model = sw.parallelize(nn.Sequential(*blocks), mesh, {"*": "F0"}, inputs="S0")
        x = torch.randn(rows // 4, width)
        model(x).sum().backward()
        model.zero_grad()
        return peak_of(lambda: sw.verify(model, x).ok or pytest.fail("a false alarm"), mesh)

    whole_block = 4 * width * (width + rows)
    assert peaks(12) - peaks(4) < 8 * whole_block * 0.4


def test_refusals(mesh):
    with pytest.raises(sw.InputError, match="no real mesh"):
        sw.verify(nn.Linear(2, 2), torch.ones(2))
    with pytest.raises(sw.InputError, match="no real mesh"):
        sw.verify(sw.parallelize(nn.Linear(2, 2), sw.virtual_mesh(tp=2)), torch.ones(2))
    with pytest.raises(sw.InputError, match="Pass a parallelized module"):
        sw.verify(torch.tanh, torch.ones(2))
    with pytest.raises(sw.InputError, match="nothing has filled"):
        sw.verify(sw.parallelize(nn.Linear(2, 2, device="meta"), mesh), torch.ones(2))
    with pytest.raises(sw.InputError, match=r"inner\.1 fails on whole tensors"):
        sw.verify(*stack(mesh, "inner.1", lambda x, w: x + sw.local(x).view(6, 6).sum() * 0))


def test_a_full_disk_on_one_rank_is_an_error_on_all(mesh):
    model, x = stack(mesh, "", lambda x, w: x)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(sw.InputError, match=r"rank 1: No space.*TMPDIR"),
    ):
        if dist.get_rank() == 1:
            patch.setattr("tempfile.TemporaryFile", functools.partial(open, "/dev/full", "r+b"))
        sw.verify(model, x)
    assert sw.verify(model, x).ok
