"""Parts of a step captured in CUDA graphs, with eager code between the replays."""

import copy

import pytest
import tiny
import torch
from compiled import MLP, MLP_PLAN
from plans import Transformer, tensor_parallel, tokens

import shardwright as sw
from support import assert_same

pytestmark = [pytest.mark.gpu_only, pytest.mark.sends, pytest.mark.captures]

PLANS = {
    "tensor": (tensor_parallel(), None),
    "data": ({}, "S0"),
    "zero2": ({"*": "F0"}, "S0"),
    "zero3": ({"*": "F0"}, "S0"),
}
#: What is captured, and what then runs eagerly after each replay.
RECIPES = {
    "step": (["clear", "backward", "update"], ["evaluate"]),
    "backward": (["clear", "backward"], ["update"]),
    "accumulation": (["backward"], ["update", "zero"]),
    "inference": (["evaluate"], ["shrink"]),
    "update": (["update"], ["evaluate", "evaluate"]),
}


def follow(recipe, model, batch, captures):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    actions = {
        "clear": optimizer.zero_grad,
        "zero": lambda: optimizer.zero_grad(set_to_none=False),
        "backward": lambda: model(*batch).backward(),
        "update": optimizer.step,
        "evaluate": torch.no_grad()(lambda: losses.append(model(*batch))),
        "shrink": torch.no_grad()(lambda: torch._foreach_mul_(list(model.parameters()), 0.9)),
    }

    def run(names):
        for name in names:
            actions[name]()

    (inside, between), side, graph = RECIPES[recipe], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run(["backward", *(inside + between) * 3])
    torch.cuda.current_stream().wait_stream(side)
    if captures:
        with torch.cuda.graph(graph, stream=side):
            run(inside)
    seen = []
    for _ in range(3):
        graph.replay() if captures else run(inside)
        run(between)
        seen += [loss.clone() for loss in losses[-1:]]
    return [*seen, *model.parameters()]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("strategy", [*PLANS, "compiled data", "compiled zero2", "compiled zero3"])
def test_replays_and_eager_code_agree_with_one_device(mesh, strategy, recipe):
    plan, inputs = PLANS[strategy.removeprefix("compiled ")]
    single, batch = Transformer(16, 2).cuda(), [t.cuda() for t in tokens()]
    model = sw.parallelize(copy.deepcopy(single), mesh, plan, inputs)
    for parameter in model.parameters() if "zero2" in strategy else ():
        torch.ops.shardwright.keep_gathered(parameter)
    model = sw.compile(model, fullgraph=True) if "compiled" in strategy else model
    own = [t[sw.local_slices(t.shape, mesh, inputs or "R")] for t in batch]
    for got, want in zip(follow(recipe, model, own, True), follow(recipe, single, batch, False), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_replay_is_refused_once_its_parameters_have_moved(mesh, compiles):
    one, x = MLP().cuda(), torch.randn(4, 6, device="cuda")
    first, second = (sw.parallelize(copy.deepcopy(one), mesh, MLP_PLAN) for _ in range(2))
    run, side = sw.compile(first) if compiles else first, torch.cuda.Stream()

    @torch.no_grad()
    def captured():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                sw.full(run(x))
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
            return graph, sw.full(run(x))

    graph, result = captured()
    sw.replan(second, mesh, {"*": "F0"})
    graph.replay()
    assert_same(result, one(x))
    sw.replan(sw.replan(first, mesh, {"*": "F0"}), mesh, MLP_PLAN)
    with pytest.raises(RuntimeError, match=r"have moved.*Capture it again"):
        graph.replay()
    graph, result = captured()
    graph.replay()
    assert_same(result, one(x))


def test_a_pending_result_is_summed_anew_after_each_replay(mesh):
    single, x, graph = (
        MLP().cuda().requires_grad_(False),
        torch.randn(4, 6, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    model = sw.parallelize(copy.deepcopy(single), mesh, MLP_PLAN)
    earlier = model(x)
    want = single(x).relu()
    with torch.cuda.graph(graph):
        result, fixed = model(x), earlier.relu()
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_same(result, single(x))
        assert_same(fixed, want)


def test_views_that_hold_other_ranks_data_follow_replays(mesh):
    single, graphs = torch.arange(12.0, device="cuda").view(4, 3), [torch.cuda.CUDAGraph() for _ in range(2)]
    x = sw.shard(single, mesh, "S0")
    read, unread = x.unfold(0, 3, 1), x[3, 0]
    with torch.cuda.graph(graphs[0]):
        result, inside = read * 2, x[0, 1]
    with torch.cuda.graph(graphs[1]):
        x.add_(1)
    assert_same(read, single.unfold(0, 3, 1))
    for _ in range(2):
        for graph in graphs:
            graph.replay()
        assert_same(result, single.unfold(0, 3, 1) * 2)
        single.add_(1)
        for got, want in ((read, single.unfold(0, 3, 1)), (unread, single[3, 0]), (inside, single[0, 1])):
            assert_same(got, want)


def test_a_replay_draws_the_first_ranks_numbers(mesh):
    single = (
        torch.nn.Sequential(torch.nn.Dropout(0.5), MLP(torch.nn.Dropout(0.5))).cuda().requires_grad_(False)
    )
    model = sw.parallelize(copy.deepcopy(single), mesh, {f"1.{name}": p for name, p in MLP_PLAN.items()})
    x, rank, graphs = (
        torch.randn(4, 6, device="cuda"),
        mesh.get_rank(),
        [torch.cuda.CUDAGraph() for _ in range(3)],
    )
    model(x)
    with torch.cuda.graph(graphs[0]):
        result = model(x)
    with torch.cuda.graph(graphs[1]):
        model(x), torch.rand_like(x)
    with torch.cuda.graph(graphs[2]):
        model.eval()(x)
        noise = torch.rand_like(x)

    torch.cuda.manual_seed(5)
    wanted = [single(x) for _ in range(2)]
    torch.cuda.manual_seed(5 + rank)
    for want in wanted:
        graphs[0].replay()
        assert_same(result, want)
    with pytest.raises(RuntimeError, match="different seeds"):
        graphs[1].replay()
    torch.cuda.manual_seed(rank)
    graphs[2].replay()
    torch.cuda.manual_seed(rank)
    assert_same(noise, torch.rand_like(x))


def test_unlike_inputs_of_a_replay_are_refused(mesh, tmp_path):
    model, x = sw.parallelize(MLP(), mesh, MLP_PLAN), torch.ones(4, 6, device="cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(side):
            for _ in range(3):
                model(x)
        with torch.cuda.graph(graph, stream=side):
            model(x)
    graph.replay()
    x.fill_(1 + 3 * mesh.get_rank())
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"an argument of the model differs.*CUDA graph's inputs"):
            graph.replay()
    x.fill_(2)
    graph.replay()

    def replays():
        for _ in range(100):
            graph.replay()
            torch.cuda.synchronize()

    def differ_once():
        x.fill_(2 + 3 * mesh.get_rank())
        graph.replay()
        x.fill_(2)

    replays()
    for finish in (replays, lambda: sw.save({"model": model}, tmp_path)):
        differ_once()
        with pytest.raises(RuntimeError, match="in a CUDA graph, an argument of the model differed"):
            finish()


@pytest.mark.simulated
@pytest.mark.allocator("native", "caching")
def test_a_replayed_decoding_step_is_one_launch(mesh):
    import simgpu
    import transformers

    single = tiny.transformer().cuda().eval()
    model = sw.compile(sw.parallelize(copy.deepcopy(single), mesh, single.tp_plan), fullgraph=True)
    token = torch.full((2, 1), 5, device="cuda")
    want = single.generate(token, max_new_tokens=8, do_sample=False)
    cache, side, graph = (
        transformers.StaticCache(single.config, 16),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )

    @torch.no_grad()
    def decode():
        token.copy_(sw.full(model(token, past_key_values=cache).logits.argmax(-1)))

    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(4):
            decode()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        decode()
    for position in range(5, 9):
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        with simgpu.counting() as counts:
            graph.replay()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        assert torch.equal(token[:, 0], want[:, position])
    assert counts["graph.launch"] == 1
    assert counts.total_of("sync.") == counts["driver.allocate"] == 0
