"""A split sequence: equal shares of causal attention, masks that are split by rows, and FlexAttention."""

import contextlib
import copy
import warnings
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from compiled import graphs_of_torch_compile
from plans import mesh_of
from tiny import transformer
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

import shardwright as sw
from shardwright._compat import attention_inputs, range_masks
from support import assert_same, check, randn, strict

LENGTH = 192


@pytest.mark.mesh((2,), (3,), (2, 2))
def test_zigzag_gives_each_rank_as_many_earlier_tokens(mesh):
    words = ",".join(["Z0"] * mesh.ndim)
    positions = sw.shard(torch.arange(48, device=mesh.device_type), mesh, words)
    assert sw.placements(positions) == words
    assert sw.local(positions).sum().item() * mesh.size() == 47 * 48 // 2
    for length in (48, 13, 1):
        whole = torch.arange(length, device=mesh.device_type)
        joined = sw.from_local(whole[sw.local_slices([length], mesh, words)], mesh, words)
        assert sw.full(joined).tolist() == whole.tolist()


@pytest.mark.cpu_only
@pytest.mark.mesh((2,), (3,), (2, 2))
@pytest.mark.parametrize("word", ["S2", "Z2"])
def test_all_ranks_compute_as_many_causal_scores(mesh, word):
    strict()
    length, words = 256 * mesh.size(), ",".join([word] * mesh.ndim)
    operands = [(randn(1, 1, length, 4), words) for _ in "qkv"]
    with torch.profiler.profile(record_shapes=True) as profile:
        outcome = check(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), mesh, *operands)
    assert sw.placements(outcome.results[0]) == words
    assert any(event.kind == "all_to_all" for event in outcome.forward) == (word == "S2")
    calls = [e for e in profile.events() if e.name == "aten::_scaled_dot_product_flash_attention_for_cpu"]
    tiles = [(e.input_shapes[0][2], e.input_shapes[1][2], e.concrete_inputs[4]) for e in calls]
    scores = sum(q * k / (2 if causal else 1) for q, k, causal in tiles if 2 < q < length)
    assert scores == length**2 / 2 / mesh.size()


class Squares(TorchDispatchMode):
    """Notes the most elements that this rank holds of any mask or scores."""

    most = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dim() == 4 and result.shape[2:] == (LENGTH, LENGTH):
            self.most = max(self.most, sw.local(result)[0, 0].numel())
        return result


def masked_step(mesh, kind, words, key_heads=2, prepare=lambda model: None):
    """Checks a step against one device's. Returns the model, and this rank's batch."""
    strict()
    options = {
        "num_key_value_heads": key_heads,
        "attn_implementation": "eager" if kind == "eager" else "sdpa",
    }
    one = transformer("MistralForCausalLM", sliding_window=50 if kind == "window" else None, **options)
    model = sw.parallelize(copy.deepcopy(one.to(mesh.device_type)), mesh, inputs=words)
    prepare(model)
    ids = torch.randint(1, 67, (2, LENGTH), device=mesh.device_type)
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    if kind == "packed":
        batch["position_ids"] = (
            torch.cat([torch.arange(n) for n in (30, 100, 62)]).expand(2, -1).to(ids.device)
        )
    elif kind not in ("window", "plain"):
        mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [120]])).long().to(ids.device)
        batch["attention_mask"] = mask.flip(1) if kind == "padded in front" else mask
    own = {k: v[sw.local_slices(v.shape, mesh, words)] if torch.is_tensor(v) else v for k, v in batch.items()}
    one(**batch).loss.backward()
    model(**own).loss.backward()
    for ours, theirs in zip(model.parameters(), one.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)
    return model, own


@contextlib.contextmanager
def short_ranges():
    """Yields the masks that are kept as ranges."""
    masks, make, fill = [], range_masks.Ranges, range_masks.Ranges.__init__
    with (
        patch.object(attention_inputs, "MOST_DENSE_TOKENS", 128),
        patch.object(range_masks, "STRIP", 40),
        patch.object(make, "__init__", lambda own, *args: masks.append(own) or fill(own, *args)),
    ):
        yield masks


@pytest.mark.mesh((2,), (3,), (2, 2))
@pytest.mark.parametrize("kind", ["packed", "padded", "padded in front", "window", "plain"])
def test_a_long_mask_is_never_dense(mesh, kind):
    for words, key_heads in (("S1", 2), ("Z1", 1)) if mesh.ndim == 1 else (("S0,S1", 2), ("S1,S1", 3)):
        with short_ranges() as masks:
            masked_step(mesh, kind, words, key_heads)
        assert [mask.made for mask in masks] == [None] * (kind != "plain")


@pytest.mark.parametrize("kind", ["packed", "padded", "plain"])
def test_a_compiled_model_keeps_a_long_mask_as_ranges(mesh, kind):
    with short_ranges() as masks:
        model, own = masked_step(mesh, kind, "Z1")
        want, compiled = sw.full(model.lm_head.weight.grad), sw.compile(model, fullgraph=True)
        masks.clear()
        for _ in range(5):
            model.zero_grad()
            compiled(**own).loss.backward()
            assert_same(model.lm_head.weight.grad, want)
    assert len(masks) >= 5 and all(mask.made is None for mask in masks)
    assert any("aten::mm" in graph for graph in sw.graphs(compiled))


def test_a_compiled_model_makes_the_dense_mask_of_a_sequence_that_is_whole(mesh):
    with short_ranges() as masks:
        model, own = masked_step(mesh, "padded", "S0")
        compiled = sw.compile(model, fullgraph=True)
        assert_same(compiled(**own).loss, sw.full(model(**own).loss))
    assert not masks and len(sw.graphs(compiled)) == 1


@pytest.mark.mesh((2, 2))
@pytest.mark.sends
def test_a_pipeline_keeps_a_long_mask_as_ranges(mesh):
    mesh = mesh_of(mesh.device_type, pp=2, cp=2)
    one = transformer("MistralForCausalLM", attn_implementation="sdpa", use_cache=False).to(mesh.device_type)
    ids = torch.randint(1, 67, (2, LENGTH), device=mesh.device_type)
    padding = (torch.arange(LENGTH) < torch.tensor([[150], [120]])).long().to(ids.device)
    batch = {"input_ids": ids, "labels": ids, "attention_mask": padding}
    plan = sw.plan(one, mesh, (), batch, micro_batches=2, inputs="S1")
    model = sw.parallelize(copy.deepcopy(one), mesh, plan)
    (want := one(**batch).loss).backward()
    with short_ranges() as masks, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(sw.step|stages)")
        assert_same(sw.step(model, **batch), want)
    for ours, theirs in zip(model.parameters(), one.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)
    assert len(masks) >= 4 and not any(mask.made is not None for mask in masks)


@pytest.mark.gpu_only
def test_dropout_under_a_mask_of_ranges_draws_the_same_again_in_backward(mesh):
    dense = torch.ones(1, 1, 16, 16, dtype=torch.bool, device="cuda").tril().triu(-5)
    ranges = range_masks.Ranges(
        range_masks.ranges_in([dense[:, 0]]), None, dense.device, sw.mesh_name(mesh), "S2"
    )
    q, k = (sw.shard(torch.randn(1, 2, 16, 16, device="cuda"), mesh, "S2") for _ in range(2))
    v = sw.shard(torch.eye(16, device="cuda").repeat(1, 2, 1, 1), mesh, "S2").requires_grad_()
    with patch.object(range_masks, "STRIP", 6):
        weights = F.scaled_dot_product_attention(q, k, v, ranges.as_mask(), 0.5)
        weights.backward(seeds := torch.randn(1, 2, 16, 16, device="cuda"))
    weights = sw.full(weights.detach())
    kept, undropped = weights != 0, sw.full(F.scaled_dot_product_attention(q, k, v.detach(), dense))
    assert (
        ranges.made is None
        and 0.3 < kept.sum() / (2 * dense.sum()) < 0.7
        and not kept[0, 0].equal(kept[0, 1])
    )
    assert_same(weights, 2 * undropped * kept)
    assert_same(v.grad, weights.mT @ seeds)


def with_hook(look):
    def prepare(model):
        model.gradient_checkpointing_enable()
        hook = model.model.layers[1].register_forward_pre_hook
        hook(lambda _, args, kwargs: look(kwargs["attention_mask"]) and None, with_kwargs=True)

    return prepare


def compile_forward(compiler):
    return lambda model: setattr(layer := model.model.layers[0], "forward", compiler(layer.forward))


def require_documents(rows):
    assert sum(map(sum, rows[0][0])) == sum(n * (n + 1) // 2 for n in (30, 100, 62))


#: What the program does, and for each mask that is kept as ranges whether it becomes dense too.
USES = {
    "a list": (with_hook(lambda mask: require_documents(mask.tolist())), [True]),
    "a copy": (with_hook(lambda mask: require_documents(copy.deepcopy(mask).tolist())), [True]),
    "an alias": (with_hook(lambda mask: mask.detach() is not None), [False]),
    "sw.compile": (compile_forward(lambda forward: sw.compile(forward, fullgraph=True)), [False]),
    "torch.compile": (compile_forward(lambda forward: torch.compile(forward, backend="eager")), [False]),
}


@pytest.mark.parametrize("use", USES)
def test_a_long_mask_serves_code_that_reads_it(mesh, use):
    with short_ranges() as masks:
        masked_step(mesh, "packed", "S1", prepare=USES[use][0])
    assert [mask.made is not None for mask in masks] == USES[use][1]


@pytest.mark.parametrize("checkpoints", [False, True])
def test_blocks_under_torch_compile_keep_a_long_mask_as_ranges(mesh, checkpoints):
    def prepare(model):
        for k, layer in enumerate(layers := model.model.layers):
            layers[k] = torch.compile(checkpoint_wrapper(layer) if checkpoints else layer, fullgraph=True)

    # A layer of transformers changes Python's state.
    lenient = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
    with short_ranges() as masks, graphs_of_torch_compile() as graphs, lenient:
        model, own = masked_step(mesh, "packed", "S1", prepare=prepare)
        want = [sw.full(weight.grad) for weight in model.parameters()]
        for _ in range(2):  # The pieces around attention are recorded by now.
            model.zero_grad()
            model(**own).loss.backward()
    for weight, gradient in zip(model.parameters(), want, strict=True):
        assert_same(weight.grad, gradient)
    assert [mask.made for mask in masks] == [None] * 3 and len(graphs) == 1


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_torch_compile_may_read_and_write_a_mask_of_ranges_between_graphs(mesh, backend):
    def attend(x, masks):
        x = F.scaled_dot_product_attention(x, x, x, masks["own"])
        torch._dynamo.graph_break()
        masks["own"][..., 0] = True
        x = x / masks["own"].sum(3, keepdim=True)
        torch._dynamo.graph_break()
        return F.scaled_dot_product_attention(x, x, x, masks["own"])

    with graphs_of_torch_compile():
        compiled = torch.compile(attend, backend=backend)
        for length in (9, 12):
            x = torch.randn(1, 1, length, 4, device=mesh.device_type)
            dense = torch.ones(1, 1, length, length, dtype=torch.bool, device=x.device).tril().triu(-3)
            ranges = range_masks.ranges_in([dense[:, 0]])
            mask = range_masks.Ranges(ranges, None, x.device, sw.mesh_name(mesh), "S2").as_mask()
            assert_same(compiled(sw.shard(x, mesh, "S2"), {"own": mask}), attend(x, {"own": dense}))


def test_a_long_mask_under_a_transform(mesh):
    with short_ranges():
        model, own = masked_step(mesh, "packed", "S1")
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        found = torch.func.grad(lambda w: torch.func.functional_call(model, w, (), own).loss)(weights)
    assert_same(found["lm_head.weight"], sw.full(model.lm_head.weight.grad))


def test_a_mask_of_ranges_takes_writes_and_second_derivatives_and_one_ranks_reads(mesh):
    device, name = torch.device(mesh.device_type), sw.mesh_name(mesh)
    dense = torch.ones(1, 1, 9, 9, dtype=torch.bool, device=device).tril().triu(-3)
    mask = range_masks.Ranges(range_masks.ranges_in([dense[:, 0]]), None, device, name, "S2").as_mask()
    if mesh.get_rank() == 0:
        assert sw.local(~mask).tolist() == (~dense)[:, :, :5].tolist()

    def curvature(x, mask):
        with sdpa_kernel(SDPBackend.MATH):
            loss = F.scaled_dot_product_attention(x, x, x, mask).sin().sum()
        return torch.autograd.grad(torch.autograd.grad(loss, x, create_graph=True)[0].square().sum(), x)[0]

    x = torch.randn(1, 1, 9, 4, device=device)
    for _ in range(2):
        got = curvature(sw.shard(x, mesh, "S2").requires_grad_(), mask)
        assert_same(got, curvature(x.clone().requires_grad_(), dense))
        mask[..., 0] = dense[..., 0] = True


def test_a_mask_with_a_gap_is_no_range():
    band = torch.ones(1, 6, 6, dtype=torch.bool).tril().triu(-1)
    assert range_masks.ranges_in(band.split(4, 2)).tolist() == [[[0, 0, 1, 2, 3, 4]], [[1, 2, 3, 4, 5, 6]]]
    band[0, 5, 0] = True
    assert range_masks.ranges_in(band.split(4, 2)) is None


@pytest.mark.parametrize("word", ["S1", "Z1"])
@pytest.mark.parametrize("kind", ["packed", "padded", "window", "eager"])
def test_no_rank_holds_a_whole_mask(mesh, kind, word):
    model, own = masked_step(mesh, kind, word)
    with Squares() as squares:
        model(**own)
    assert squares.most == LENGTH**2 / 2


def test_layers_share_a_mask_until_it_is_written(mesh):
    q, k, v = (
        sw.shard(torch.randn(1, 2, LENGTH, 8).to(mesh.device_type), mesh, "S2").requires_grad_()
        for _ in "qkv"
    )
    mask = sw.shard(
        torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=mesh.device_type).tril(), mesh, "S2"
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        outputs = [F.scaled_dot_product_attention(q, k, v, mask) for _ in range(3)]
        sw.local(mask).fill_(True)
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask))
    assert len({sw.local(t).data_ptr() for t in saved if t.shape[-2:] == (LENGTH, LENGTH)}) == 2
    assert_same(outputs[3], F.scaled_dot_product_attention(*(sw.full(t) for t in (q, k, v))))


def test_a_rank_holds_only_its_samples_masks(mesh):
    model = sw.parallelize(transformer(), mesh, inputs="S0")
    masks = []
    model.model.layers[0].register_forward_pre_hook(
        lambda _, a, k: masks.append(k["attention_mask"]), with_kwargs=True
    )
    ids = torch.randint(1, 67, (3, 8))
    model(input_ids=ids, attention_mask=(torch.arange(8) < 6).expand(3, 8).long())
    assert sw.local(masks[0]).shape == (3, 1, 8, 8)


@pytest.mark.mesh((2,), (2, 2))
def test_flex_attention(mesh):
    warnings.filterwarnings("ignore", "flex_attention called without")
    torch._dynamo.reset()
    device, learns = mesh.device_type, mesh.device_type != "cpu"
    documents = torch.arange(40, device=device).expand(3, 40) // torch.tensor(
        [[9], [15], [40]], device=device
    )
    q, k, v, slopes = randn(3, 4, 40, 16), randn(3, 2, 40, 16), randn(3, 2, 40, 16), randn(4)

    def attend(q, k, v, slopes, own):
        def sees(b, h, i, j):
            return (i >= j) & (own[b, i] == own[b, j])

        def biased(score, b, h, i, j):
            return score + slopes[h] * (i - j) / 40

        blocks = create_block_mask(sees, 3, None, 40, 40, device, BLOCK_SIZE=16)
        output, extra = flex_attention(
            q, k, v, biased, blocks, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        return output, extra.lse

    for words in ("S0", "S1[3@0+1@1]", "S2") if mesh.ndim == 1 else ("S1,S2",):
        of_keys, of_documents = words.partition("[")[0], ",".join(["S1"] * mesh.ndim)
        operands = (q, words), (k, of_keys), (v, of_keys), (slopes, None), (documents, of_documents)
        outcome = check(
            attend, mesh, *((t.float() if t.is_floating_point() else t, p) for t, p in operands), grad=learns
        )
        assert sw.placements(outcome.results[0]) == sw.placements(sw.shard(q, mesh, words))


def test_a_plain_mask_of_two_dims_does_not_travel(mesh):
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=mesh.device_type).tril().triu(-20)
    operands = [(torch.randn(1, 2, LENGTH, 8), "S2") for _ in "qkv"]
    outcome = check(lambda *qkv: F.scaled_dot_product_attention(*qkv, mask), mesh, *operands)
    assert outcome.forward.bytes < mask.numel()


def test_the_ranks_may_make_their_kinds_of_mask_in_any_order(mesh):
    masks = pytest.importorskip("transformers.masking_utils")
    kinds = ["sliding_attention", "full_attention"]
    config = transformer("Gemma2ForCausalLM", layer_types=kinds, sliding_window=3).config
    whole = torch.ones(4, 8, 24).to(mesh.device_type), (torch.arange(8) < 6).expand(4, 8).to(mesh.device_type)
    makers = [masks.create_causal_mask, masks.create_sliding_window_causal_mask]
    split = [sw.shard(tensor, mesh, "S0") for tensor in whole]
    made = {make: make(config, *split, None) for make in makers[:: 1 - 2 * mesh.get_local_rank()]}
    for make in makers:
        assert_same(made[make], make(config, *whole, None))
