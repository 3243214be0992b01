"""Sharded draws against one device's, bit for bit. On CUDA this is the real test of the Philox kernel."""

import pytest
import torch

import shardwright as sw

DRAWS = {
    "uniform_": lambda x: [x.uniform_(-0.3, 1.1)],
    "normal_": lambda x: [x.normal_(0.1, 0.02)],
    "bernoulli_": lambda x: [x.bernoulli_(0.3)],
    "rand_like": lambda x: [torch.rand_like(x)],
    "randn_like": lambda x: [torch.randn_like(x)],
    "native_dropout": lambda x: torch.native_dropout(x, 0.1, True),
}


def rows_for(mesh):
    """Odd, and on a GPU enough that 1024 columns take several rounds of its grid."""
    if mesh.device_type != "cuda":
        return 17
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return 24 * gpu.multi_processor_count * gpu.max_threads_per_multi_processor // 1024 | 1


def compare(draw, plain, sharded):
    """Returns the most GPU memory that the sharded draw added."""

    def run(x):
        torch.manual_seed(1)
        torch.rand(3, device=plain.device)
        return draw(x), torch.rand(8, device=plain.device)

    expected, following = run(plain)
    if plain.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if plain.is_cuda else 0
    results, after = run(sharded)
    peak = torch.cuda.max_memory_allocated() if plain.is_cuda else 0
    assert torch.equal(after, following), "the generator is in another state"
    for got, want in zip(results, expected, strict=True):
        assert got.stride() == want.stride()
        assert torch.equal(sw.full(got), want)
    return peak - before


@pytest.mark.parametrize("name", DRAWS)
def test_a_piece_is_drawn_as_on_one_device(mesh, name):
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        # The columns give dropout each of its vector widths.
        for columns, placements in ((1024, "S1/4"), (1020, "S0"), (1022, "S1"), (1023, "S0")):
            plain = torch.randn(rows_for(mesh), columns, device=mesh.device_type, dtype=dtype)
            sharded = sw.shard(plain, mesh, placements)
            for x, y in ((plain, sharded), (plain.t(), sharded.t())):
                compare(DRAWS[name], x, y)
                added = compare(DRAWS[name], x, y)
                assert added < plain.nbytes, f"{dtype} {x.shape} {placements} was drawn whole again"


def test_dropout_of_a_misaligned_or_gapped_view(mesh):
    plain = torch.randn(rows_for(mesh) // 4 * 4 + 1, 1023, device=mesh.device_type)
    sharded = sw.shard(plain, mesh, "S1")
    for view in (lambda x: x[1:], lambda x: x[:-1, :1000], lambda x: x[:-1, :1000].t()):
        for _ in range(2):
            compare(DRAWS["native_dropout"], view(plain), view(sharded))


@pytest.mark.parametrize("name", ["randn_like", "native_dropout"])
def test_a_compiled_step_draws_the_piece_alone(mesh, name):
    plain = torch.randn(rows_for(mesh), 1024, device=mesh.device_type)
    sharded, compiled = sw.shard(plain, mesh, "S1"), sw.compile(DRAWS[name], fullgraph=True)

    def draw(x):
        return (compiled if sw.is_sharded(x) else DRAWS[name])(x)

    compare(draw, plain, sharded)
    assert compare(draw, plain, sharded) < plain.nbytes
