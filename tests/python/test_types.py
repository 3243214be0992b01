"""Placements as values, the language of globs, a model's state, and the stub of the plugin's operators."""

import copy
import gc
import io
import pickle
import weakref

import ops_stub
import pytest
import torch
from plans import Transformer, tensor_parallel, tokens
from torch import nn

import shardwright as sw
from shardwright._compat.torch_private import script_module
from shardwright._core.placements import Pending, Placements, Replicate, Split
from shardwright._model.blocks import find_blocks
from support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


def test_the_stub_agrees_with_the_registered_schemas():
    assert ops_stub.STUB.read_text() == ops_stub.stub(), "run python tests/ops_stub.py"


def test_placements_have_their_parts():
    assert Placements.parse(" r, p,s-1 ,F0/4:2:2,S1/3,S0[3@0+2@1]") == (
        Replicate(),
        Pending(),
        Split(-1),
        Split(0, (2, 1, 1), stored=True),
        Split(1, (1, 1, 1)),
        Split(0, runs=((3, 0), (2, 1))),
    )
    kinds = {text: Placements.parse(text) for text in ("R,R", "R,P", "S0,R", "R,F0")}
    for k, name in enumerate(("is_whole", "has_pending", "has_split", "has_stored")):
        assert [text for text, placements in kinds.items() if getattr(placements, name)] == [list(kinds)[k]]
    assert str(Placements.parse("P,S0").settled()) == "R,S0"


@pytest.mark.parametrize("text", ["R,R", "F0,S1", "S0/3,R", "S0/2:1:1,F1", "R,S0[3@0+2@1]"])
def test_placements_print_as_the_plugin_does(text):
    x = sw.shard(torch.zeros(24, 4), sw.virtual_mesh(a=2, b=2), Placements.parse(text))
    assert str(Placements.of(x)) == sw.placements(x) == text


def test_bad_input_is_both_kinds_of_error_and_has_one_prefix():
    with pytest.raises(ValueError, match=r"^\[shardwright\] weight: 'Z' is no placement") as caught:
        sw.parallelize(nn.Linear(2, 2), sw.virtual_mesh(tp=2), {"weight": "Z"})
    assert isinstance(caught.value, RuntimeError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_placements_in_place_of_a_plan_are_refused():
    with pytest.raises(sw.InputError, match=r"plan is 'F0'\. Pass a Plan, or a dict"):
        sw.parallelize(nn.Linear(2, 2), sw.virtual_mesh(tp=2), "F0")


def nested():
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False)))


@pytest.mark.parametrize("value", ["S0", "colwise"])
@pytest.mark.parametrize(
    ("glob", "names"),
    [
        ("0.weight", "0.weight"),
        ("0.*", "0.weight 0.bias"),
        ("*.b*s", "0.bias 1.0.bias"),
        ("1.[01].w?ight", "1.0.weight 1.1.weight"),
        ("1.0", "1.0.weight 1.0.bias"),
        ("bias", "0.bias 1.0.bias"),
        ("1", "1.1.weight"),
    ],
)
def test_a_glob_names_the_same_parameters_wherever_it_stands(glob, names, value):
    mesh, model = sw.virtual_mesh(tp=2), nested()
    plan = sw.plan(model, mesh, torch.zeros(2, 4), pinned={glob: value, "*": "R"})
    assert [name for name, placements in plan.items() if placements == "S0"] == names.split()
    for module in (model, script_module(nested())):
        sw.parallelize(module, mesh, {glob: value})
        assert {name: sw.placements(p) for name, p in module.named_parameters()} == dict(plan)


def test_placements_for_a_module_without_parameters_of_its_own_are_refused():
    with pytest.raises(sw.InputError, match="'blocks' matches no parameter"):
        sw.parallelize(Transformer(), sw.virtual_mesh(tp=2), {"blocks": "F0"})


def test_a_script_module_has_the_blocks_of_its_source():
    model = nn.Sequential(nn.Embedding(4, 4), *(nn.Sequential(nn.Linear(4, 4)) for _ in range(2)))
    for module in (model, script_module(model)):
        assert find_blocks(module) == list(module.children())[1:]


def test_copies_and_pickles_keep_their_own_state(mesh):
    model, batch = Transformer(depth=1).to(mesh.device_type), [t.to(mesh.device_type) for t in tokens()]
    want, own = model(*batch), [t.chunk(2)[mesh.get_local_rank()] for t in batch]
    sw.parallelize(model, mesh, tensor_parallel(), inputs="S0")
    torch.save(model, file := io.BytesIO())
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    sw.parallelize(model, mesh)
    assert len(model._forward_pre_hooks) == 1
    assert_same(model(*batch), want)
    for twin in twins:
        assert_same(twin(*own), want)


def test_a_module_that_takes_over_the_hooks_joins_its_inputs(mesh):
    model, heir = sw.parallelize(nn.Identity(), mesh, inputs="S0"), nn.Identity()
    vars(heir).update({name: table for name, table in vars(model).items() if "_hook" in name})
    assert heir(torch.zeros(3)).shape == (6,)
    assert sw.parallelize(heir, mesh)(torch.zeros(3)).shape == (3,)


def test_a_dropped_model_is_freed_without_the_collector(mesh):
    model = sw.parallelize(nested(), mesh, {"0.*": "F0"}, inputs="S0")
    model(torch.zeros(2, 4))
    alive = [weakref.ref(model), weakref.ref(model[1][0].weight)]
    gc.disable()
    try:
        del model
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()
