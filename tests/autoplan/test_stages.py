"""What real models ask of a pipeline, against one device."""

import copy
import functools
import itertools
import types

import numpy
import pytest
import torch
from autoplan.steps import Chain, assert_steps_alike, restaged, staged, stages_of
from plans import Transformer, mesh_of, tensor_parallel, tokens
from tiny import transformer
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from shardwright._plan.pipeline.order import SCHEDULES, events_of
from support import assert_same, randn

pytestmark = pytest.mark.sends


def straight(m, x, _):
    return m.loss(m.through(m.stem(x)))


def received(log):
    return [event.bytes for event in log if event.kind == "recv"]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_no_order_has_ranks_that_wait_in_a_circle(schedule):
    """Here a message stops both its ranks until each has come to it."""
    chunks = {"gpipe": [1], "1f1b": [1], "zero_bubble_v": [2]}.get(schedule, [1, 2, 3])
    for ranks, own, batches in itertools.product([2, 3, 4], chunks, [1, 2, 5, 8]):
        left = [[*events_of(k, schedule, ranks, own * ranks, batches, True)] for k in range(ranks)]
        done = []
        while any(left):
            before = sum(map(len, left))
            for rank, events in enumerate(left):
                verb, what, peer = events[0] if events else (None, None, None)
                if verb == "run":
                    done.append(events.pop(0).what)
                elif verb == "send" and left[peer][0] == ("receive", what, rank):
                    del events[0], left[peer][0]
            assert sum(map(len, left)) < before, (ranks, own, batches)
        assert len(set(done)) == len(done) == own * ranks * batches * (3 if "zero" in schedule else 2)
        assert all(
            done.index(p) > done.index(p._replace(kind="backward")) for p in done if p.kind == "weights"
        )


def pruned(m, x, mask):
    x = m.through(m.stem(x)[mask], [0])
    kept = x[:, 0] > 0
    return m.loss(m.through(x[kept], [1, 2, 3]))


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble_v"])
def test_lengths_that_depend_on_the_data(mesh, schedule):
    def batch(*lengths):
        return randn(4, 6, 4), torch.arange(6) < torch.tensor(lengths)[:, None]

    stages = [0, 0, 1, 1] if schedule == "1f1b" else range(4)
    with pytest.warns(match="cannot be followed without its values"):
        pair = staged(mesh, Chain(pruned).double(), batch(6, 5, 4, 6), None, stages, schedule)
    for lengths in ((6, 5, 4, 6), (0, 0, 6, 3), (6, 6, 2, 1)):
        assert_steps_alike(*pair, batch(*lengths))


@pytest.mark.mesh((4,))
@pytest.mark.filterwarnings("ignore:.*without its values")
def test_lengths_that_differ_between_the_data_ranks(mesh):
    mesh, x = mesh_of(mesh.device_type, pp=2, dp=2), randn(4, 6, 4)
    masks = [
        torch.arange(6) < torch.tensor(own)[:, None] for own in ((6, 5, 4, 6), (0, 3, 0, 0), (1, 6, 2, 0))
    ]
    model = Chain(lambda m, x, mask: straight(m, x[mask], None)).double()
    pair = staged(mesh, model, (x, masks[0]), inputs="S0", pinned={"*": "R"})
    for mask in masks:
        assert_steps_alike(*pair, (x, mask))


def residual(m, x, _):
    x = m.stem(x)
    for block in m.blocks:
        x = x + block(x)
    return m.loss(x)


def written_in_place(m, x, _):
    first = m.blocks[0](m.stem(x)).mul_(2)
    return m.loss(m.through(first, [1, 2, 3]) * first)


def losses_between(m, x, _):
    x = m.blocks[0](m.stem(x))
    early = x.square().mean().sqrt()
    return m.loss(m.through(x, [1, 2, 3])) * early


def cut_off(m, x, _):
    return m.loss(m.through(m.through(m.stem(x), [0, 1]).detach(), [2, 3]))


def first_module_again(m, x, _):
    return m.loss(m.through(x := m.stem(x)) + x)


@pytest.mark.parametrize("program", [residual, written_in_place, losses_between, cut_off, first_module_again])
def test_values_of_older_stages(mesh, program):
    model, x = Chain(program, functools.partial(nn.Linear, 4, 4)).double(), randn(4, 4)
    assert_steps_alike(*staged(mesh, model, x, None, range(4), "zero_bubble_v"), [x])


def test_a_path_that_changes_between_steps(mesh):
    def program(m, x, _):
        seen = [m.stem(x)]
        for k in m.called:
            seen.append(m.blocks[k](seen[-1]))
        return m.loss(seen[-1] + seen[m.read])

    model, x = Chain(program).double(), randn(4, 4)
    model.called, model.read = range(4), -1
    pair = staged(mesh, model, x, None, [0, 0, 1, 1])
    for called, read, warning in (
        (range(4), -1, None),
        ([0, 2], -1, None),
        (range(4), 1, None),
        ([0, 1, 2, 0, 3], -1, "blocks.0 is called again"),
    ):
        for own in pair:
            own.called, own.read = called, read
        assert_steps_alike(*pair, [x], uncut=warning)


def test_a_long_note_and_outputs_of_all_kinds(mesh):
    class Block(nn.Linear):
        def forward(self, state):
            x = super().forward(state["x"]) * state["on"] * (state["count"] % 2**62 % 7)
            x, rest = x * state["hidden"].scale, {"text": "a" * 9000, "none": x[:, :0]}
            return state | {"x": x, "on": x > -1, "count": state["count"] + 1} | rest

    def program(m, x, _):
        count = torch.full_like(x, 2**61 + 1, dtype=torch.long)
        hidden = types.SimpleNamespace(scale=torch.arange(4, device=x.device))
        return m.loss(m.through({"x": m.stem(x), "on": x > 0, "count": count, "hidden": hidden})["x"])

    model, x = Chain(program, lambda: Block(4, 4)).double(), randn(4, 4)
    assert_steps_alike(*staged(mesh, model, x), [x])


def test_running_statistics_before_the_blocks_change_once(mesh):
    model, x = Chain(lambda m, x, _: straight(m, m.norm(x), None)), randn(4, 4)
    model.norm = nn.BatchNorm1d(4, affine=False)
    model, reference = staged(mesh, model.double(), x, None, range(4), "interleaved")
    assert_steps_alike(model, reference, [x], uncut="running statistics")
    for ours, theirs in zip(model.buffers(), reference.buffers(), strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (lambda m, x, _: m.loss(m.through(x, [0, 1, 0, 1])), "blocks.0 is called more than once"),
        (lambda m, x, _: m.loss(m.through(x) * m.kept.pop(0)), "reads a value from inside blocks.0"),
        (lambda m, x, _: m.loss(m.blocks[2](x)), "blocks.2 is its only block"),
    ],
)
def test_a_model_that_cannot_be_cut_is_refused_by_a_modules_name(program, cause):
    class Block(nn.Linear):
        def forward(self, x):
            model.kept.append(x := super().forward(x))
            return x.tanh()

    model = Chain(program, lambda: Block(4, 4))
    model.kept = []
    with pytest.raises(ValueError, match=f"can be cut into 1, because .*{cause}"):
        sw.plan(model, sw.virtual_mesh(pp=2), torch.randn(4, 4), micro_batches=2)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = (
            nn.Linear(*sizes, bias=False, dtype=torch.float64) for sizes in ((4, 2), (2, 4))
        )

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return 2 * self.model(x)


def adapt(model, blocks, device="cpu"):
    torch.manual_seed(1)
    model.requires_grad_(False)
    for k in blocks:
        model.blocks[k][0] = Adapted(model.blocks[k][0]).to(device)
    return model


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("blocks", [(1, 2), (3,), (0,)])
def test_adapters_on_a_frozen_model(mesh, blocks, late):
    model, x = Chain(straight).double(), randn(4, 4)
    pair = staged(mesh, model if late else adapt(model, blocks), x, None, [0, 0, 1, 1], "zero_bubble")
    if late:
        pair = [Wrapper(adapt(own, blocks, mesh.device_type)) for own in pair]
    for _ in range(2):
        with sw.traffic() as log:
            assert_steps_alike(*pair, [x])
    # No gradient goes back to a stage that is all frozen.
    assert received(log) == ([] if min(blocks) > 1 and mesh.get_local_rank() == 0 else [64, 64])


def test_a_wrapper_with_parameters_of_its_own_warns(mesh):
    x = randn(4, 4)
    pair = [Wrapper(own) for own in staged(mesh, Chain(straight).double(), x)]
    for own in pair:
        own.spare = nn.Parameter(torch.ones(1, device=mesh.device_type))
    assert_steps_alike(*pair, [x], uncut="around it has other parameters")


@pytest.mark.parametrize("schedule", ["zero_bubble", "zero_bubble_v"])
def test_zero_bubble_schedules_leave_the_matrices_for_later(mesh, schedule):
    """Hooks on the way, shared weights and recomputed blocks must not change a gradient."""
    mesh, model, x = mesh_of(mesh.device_type, pp=2), Chain(straight).double(), randn(8, 4)
    model.blocks[2].append(model.blocks[2][0])
    document = sw.plan(model, mesh, x, micro_batches=4, schedule=schedule).to_dict()
    assert document["schedule"] == schedule
    document["blocks"][1]["recompute"] = True
    reference = copy.deepcopy(model.to(mesh.device_type))
    sw.parallelize(model, mesh, restaged(sw.Plan(document), range(4)))
    order = []

    def halve(layer, args, output):
        output.register_hook(lambda gradient: gradient / 2)
        if layer is model.blocks[3][0] and layer.weight.is_leaf:
            args[0].register_hook(lambda _: order.append(layer.weight.grad is None))

    for own in (model, reference):
        own.blocks[3][0].register_forward_hook(halve)
    assert_steps_alike(model, reference, [x])
    has_last = mesh.get_local_rank() == (schedule == "zero_bubble")
    assert order[:1] == [True] * has_last and len(order) == 4 * has_last


def test_zero_bubble_schedules_are_priced_as_faster_and_larger():
    with torch.device("meta"):
        model = Transformer(width=2048, depth=16, heads=16, words=128, tied=False)
        batch = tuple(torch.empty(2, 32, 1024, dtype=torch.long))
    options = {"hardware": "A100", "recompute": False, "micro_batches": 8}
    plans = {
        name: sw.plan(model, sw.virtual_mesh(pp=4), batch, schedule=name, **options) for name in SCHEDULES
    }
    seconds = {name: plan.predicted.step_seconds for name, plan in plans.items()}
    assert max(seconds["zero_bubble"], seconds["zero_bubble_v"]) < seconds["interleaved"] < seconds["1f1b"]
    # Of 8 + 3 slots, the bubble of 3 shrinks to a sixth or a little more.
    assert 8.5 / 11 <= seconds["zero_bubble_v"] / seconds["1f1b"] < 9 / 11
    peaks = [plans[name].predicted.peak_bytes for name in ("1f1b", "zero_bubble_v", "gpipe")]
    assert peaks == sorted(peaks)
    assert stages_of(plans["zero_bubble_v"]) == [k // 2 for k in range(16)]
    with pytest.raises(ValueError, match="4 stages, but zero_bubble_v needs 8"):
        sw.Plan(plans["1f1b"].to_dict() | {"schedule": "zero_bubble_v"})


@pytest.mark.mesh((4,))
@pytest.mark.parametrize(
    "options",
    [{"inputs": "S0", "pinned": {"*": "F0"}}, {"inputs": "S1", "pinned": tensor_parallel()}],
    ids=["zero3", "sequence"],
)
def test_zero_bubble_with_other_parallelism(mesh, options):
    mesh, batch = mesh_of(mesh.device_type, pp=2, dp=2), tokens()
    pair = staged(mesh, Transformer().double(), batch, None, range(4), "zero_bubble_v", **options)
    assert_steps_alike(*pair, batch)


@pytest.mark.mesh((4,))
@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 plans groups only in bfloat16")
def test_experts_split_over_the_data_axis(mesh):
    sizes = {"intermediate_size": 32, "num_local_experts": 4, "use_cache": False}
    model = transformer("MixtralForCausalLM", **sizes, output_router_logits=True, router_aux_loss_coef=0.5)
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(1, 60, (4, 6)))
    options = {"inputs": "S0", "pinned": {"*.experts.*": "S0", "*": "R"}}
    mesh = mesh_of(mesh.device_type, pp=2, dp=2)
    model, reference = staged(mesh, model, (), batch, **options)
    assert_steps_alike(model, reference, kwargs=batch)
    held = [len(sw.local(layer.mlp.experts.down_proj)) for layer in model.model.layers]
    assert held == [2 * (stage == mesh.get_local_rank("pp")) for stage in range(2)]


def encoder_decoder(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 40, "d_model": 8, "decoder_start_token_id": 1, "pad_token_id": 0}
    if kind == "T5":
        sizes |= {"d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
    else:
        own = {"layers": 2, "attention_heads": 2, "ffn_dim": 8}
        sizes |= {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in own.items()}
        sizes |= {"init_std": 0.3, "bos_token_id": 1, "eos_token_id": 2}
    batch = {"input_ids": torch.randint(3, 40, (4, 5)), "labels": torch.randint(3, 40, (4, 3))}
    batch["labels"][1, 1:] = -100
    if kind == "Whisper":
        sizes |= {"num_mel_bins": 3, "max_source_positions": 5, "begin_suppress_tokens": None}
        batch = {"input_features": torch.randn(4, 3, 10), "labels": batch["labels"]}
    model = getattr(transformers, f"{kind}ForConditionalGeneration")
    return model(model.config_class(**sizes)).eval(), batch


@pytest.mark.parametrize("kind", ["T5", "Bart", "Whisper"])
def test_a_cut_inside_the_decoder(mesh, kind):
    model, batch = encoder_decoder(kind)
    stages, schedule = (range(4), "interleaved") if kind == "T5" else ([0, 0, 0, 1], "1f1b")
    assert_steps_alike(*staged(mesh, model, (), batch, stages, schedule), kwargs=batch)


@pytest.mark.parametrize("reentrant", [False, True])
def test_blocks_that_the_model_checkpoints_itself(mesh, reentrant):
    def program(m, x, _):
        x = m.stem(x)
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant) if m.saves else block(x)
        return m.loss(x)

    model, x = Chain(program).double(), randn(4, 4)
    model.saves = False
    pair = staged(mesh, model, x, None, range(4), "zero_bubble")
    for own in pair:
        own.saves = True
    assert_steps_alike(*pair, [x], uncut="use_reentrant=False" if reentrant else None)


@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "GPT2LMHeadModel", "T5"])
def test_generate_keeps_each_layers_cache_on_its_stage(mesh, kind):
    ids = torch.randint(3, 40, (2, 4))
    model, batch = (
        encoder_decoder(kind)
        if kind == "T5"
        else (transformer(kind).eval(), {"input_ids": ids, "labels": ids})
    )
    model, reference = staged(mesh, model, (), batch, [0, 0, 0, 1] if kind == "T5" else [0, 1])
    ids, options = ids.to(mesh.device_type), {"max_new_tokens": 3, "return_dict_in_generate": True}
    for prompt, more in ((ids[:1], {}), (ids, {"num_beams": 2}), (ids, {"do_sample": True})):
        torch.manual_seed(0)
        want = reference.generate(prompt, **options, **more)
        torch.manual_seed(0)
        got = model.generate(prompt, **options, **more)
        assert_same(got.sequences, want.sequences)
        cache = got.get("cache") or got.past_key_values
        for own in (cache.self_attention_cache, cache.cross_attention_cache) if kind == "T5" else [cache]:
            held = [sw.local(layer.keys).numel() + sw.local(layer.values).numel() > 0 for layer in own.layers]
            assert held == [stage == mesh.get_local_rank() for stage in range(2)], more


@pytest.mark.parametrize("source", ["torch", "numpy"])
@pytest.mark.parametrize(("schedule", "stages"), [("1f1b", [0, 0, 1, 1]), ("interleaved", [0, 1, 2, 3])])
def test_stages_with_unlike_seeds_draw_the_same_noise(mesh, source, schedule, stages):
    class Denoising(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.PReLU(init=1.0) for _ in range(4))

        def forward(self, x):
            h = target = x + torch.randn_like(x) if source == "torch" else x + numpy.random.randn()
            for block in self.blocks:
                h = block(h)
            return (h - target).square().mean()

    x = torch.ones(4, 8)
    model, _ = staged(mesh, Denoising(), (x,), stages=stages, schedule=schedule)
    torch.manual_seed(rank := torch.distributed.get_rank())
    numpy.random.seed(rank)
    assert [sw.step(model, x).item() for _ in range(3)] == [0] * 3
