"""`generate`: the cache that a compiled model chooses, its graphs, and beams over a split batch."""

import copy

import pytest
import torch
from tiny import transformer
from torch.utils.flop_counter import FlopCounterMode

import shardwright as sw
from support import assert_same

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:.*(runs eagerly|has no sharding rule)")


def pair(mesh, name="LlamaForCausalLM", inputs=None, **changes):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    one = transformer(name, **sizes | changes).to(mesh.device_type).eval()
    return one, sw.parallelize(copy.deepcopy(one), mesh, {} if inputs else one.tp_plan, inputs)


def prompts(mesh, rows, length):
    return torch.randint(3, 67, (rows, length), device=mesh.device_type)


class Streamer:
    def __init__(self, most=99):
        self.calls, self.most = [], most

    def put(self, tokens):
        self.calls.append(tokens.tolist())
        if len(self.calls) > self.most:
            raise LookupError("enough")

    def end(self):
        self.calls.append("end")


def refuse_static_caches(model, after, error=ValueError):
    """Returns a list with an entry for each step that has had such a cache. Steps raise before any graph."""
    steps, prepare = [], type(model).prepare_inputs_for_generation

    def refusing(self, input_ids, **kwargs):
        if any(isinstance(value, transformers.StaticCache) for value in kwargs.values()):
            steps.append(input_ids.size(1))
            if len(steps) > after:
                raise error("no static cache")
        return prepare(self, input_ids, **kwargs)

    model.__class__ = type("Refusing", (type(model),), {"prepare_inputs_for_generation": refusing})
    return steps


def test_falcon_with_alibi_gets_its_own_cache(mesh):
    sizes = {"vocab_size": 67, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.FalconConfig(**sizes, alibi=True, eos_token_id=None, initializer_range=0.3)
    one = transformers.FalconForCausalLM(config).to(mesh.device_type).eval()
    model, ids = sw.compile(sw.parallelize(copy.deepcopy(one), mesh, {})), prompts(mesh, 2, 5)
    ids[0, :2] = 0
    options = {"attention_mask": ids.ne(0).long(), "max_new_tokens": 1}
    assert_same(model.generate(ids, **options), one.generate(ids, **options))
    assert sw.graphs(model)


@pytest.mark.parametrize(("after", "error"), [(0, ValueError), (2, ValueError), (0, torch.OutOfMemoryError)])
def test_a_failure_with_our_cache_leaves_no_trace(mesh, after, error):
    one, model = pair(mesh)
    steps, ids, found = refuse_static_caches(model, after, error), prompts(mesh, 2, 5), []
    # Under a dispatch mode a compiled model chooses its cache as ever, but spends no time on captures.
    with pytest.warns(match="dispatch mode"), FlopCounterMode(display=False):
        stopping = Streamer(most=0)
        with pytest.raises(LookupError):
            sw.compile(model).generate(ids, max_new_tokens=4, streamer=stopping)
        assert len(stopping.calls) == 1
        for candidate in (one, sw.compile(model), sw.compile(model)):
            torch.manual_seed(3)
            streamer = Streamer()
            tokens = candidate.generate(ids, max_new_tokens=4, do_sample=True, streamer=streamer)
            found.append((tokens.tolist(), streamer.calls, torch.rand(1, device=ids.device).item()))
    assert found[0] == found[1] == found[2]
    assert len(steps) == after + (2 if error is torch.OutOfMemoryError else 1)


def test_a_static_cache_that_was_asked_for_may_fail(mesh):
    _, model = pair(mesh)
    refuse_static_caches(model, 0)
    with pytest.raises(ValueError, match="no static cache"):
        sw.compile(model).generate(prompts(mesh, 2, 5), max_new_tokens=2, cache_implementation="static")


def test_two_captures_serve_all_batches_lengths_and_windows(mesh):
    one, model = pair(mesh, "MistralForCausalLM", sliding_window=6)
    model = sw.compile(model)
    for rows, length in ((2, 4), (3, 9), (2, 70), (2, 5)):
        ids = prompts(mesh, rows, length)
        assert_same(model.generate(ids, max_new_tokens=5), one.generate(ids, max_new_tokens=5))
    # A further token is recorded for each batch and each length of the cache.
    assert sorted("any shape" in text for text in sw.graphs(model)) == [False] * 3 + [True] * 2


def test_a_window_that_only_the_cache_knows_keeps_that_cache(mesh):
    one, model = pair(mesh, sliding_window=4)
    ids = prompts(mesh, 2, 9)
    assert_same(sw.compile(model).generate(ids, max_new_tokens=4), one.generate(ids, max_new_tokens=4))


def test_torch_compile_generates_from_graphs(mesh):
    one, model = pair(mesh)
    ids = prompts(mesh, 2, 5)
    want = one.generate(ids, max_new_tokens=5)

    def is_from_graphs(wrapper):
        with sw.traffic() as log:
            got = wrapper.generate(ids, max_new_tokens=5)
        assert_same(got, want)
        return "shardwright::compile" in {entry.op for entry in log}

    assert not is_from_graphs(torch.compiler.disable(model))
    compiled = torch.compile(model, fullgraph=True)
    assert is_from_graphs(compiled)
    before = compiled.generate
    compiled.generate = lambda ids: before(ids, max_new_tokens=5)[:, -1]
    assert_same(compiled.generate(ids), want[:, -1])


@pytest.mark.parametrize("rows", [(2, 2), (1, 2), (1, 0)], ids=str)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_beams_leave_a_split_cache_where_it_is(mesh, rows, cache):
    one, model = pair(mesh, inputs="S0")
    ids = prompts(mesh, sum(rows), 20)
    own = ids.split(rows)[mesh.get_local_rank()]
    options = {"max_new_tokens": 5, "num_beams": 3, "return_dict_in_generate": True, "disable_compile": True}
    want = one.generate(ids, **options, cache_implementation=cache)
    with sw.traffic() as log:
        got = model.generate(own, **options, cache_implementation=cache)
    assert_same(got.sequences, want.sequences)
    ours, theirs = got.past_key_values, want.past_key_values
    assert len(sw.local(ours.layers[0].keys)) == 3 * len(own)
    assert log.bytes < theirs.layers[0].keys.nbytes / 2
    assert_same(ours.layers[0].keys, theirs.layers[0].keys)
    across_samples = torch.arange(3 * len(ids), device=ids.device).flip(0)
    for each in (ours, theirs):
        each.reorder_cache(across_samples)
    assert_same(ours.layers[0].values, theirs.layers[0].values)


@pytest.mark.gpu_only
def test_reordering_beams_does_not_wait(mesh):
    class Watched(transformers.DynamicCache):
        def reorder_cache(self, index):
            torch.cuda.set_sync_debug_mode("error")
            try:
                with sw.traffic() as log:
                    super().reorder_cache(index)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            sent.append(log.bytes)

    (_, model), sent = pair(mesh, inputs="S0"), []
    own = prompts(mesh, 1 + mesh.get_local_rank(), 5)
    model.generate(own, max_new_tokens=3, num_beams=2, past_key_values=Watched())
    assert sent == [0, 0, 0]
