"""A bfloat16 Llama and a ResNet under every strategy, eager and then compiled, beside one device."""

import copy
import functools
import os

import pytest
import torch
from plans import mesh_of
from tiny import transformer

import shardwright as sw
from support import strict

pytestmark = pytest.mark.gpu_only

EAGER_STEPS, COMPILED_STEPS = 3, 2
MODELS = pytest.mark.parametrize("name", ["llama", "resnet"])
STRATEGIES = pytest.mark.parametrize(
    "strategy",
    [
        "data",
        "zero2",
        "zero3",
        "tensor",
        "sequence",
        "ring",
        pytest.param("pipeline", marks=pytest.mark.sends),
    ],
)


def llama():
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    model = transformer(**sizes, num_key_value_heads=2, num_hidden_layers=4, initializer_range=0.1)
    model.config.use_cache = False
    tokens = torch.randint(1, 64, (8, 16))
    return model, {"input_ids": tokens, "labels": tokens}


def resnet():
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4, "num_labels": 8}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, layer_type="basic"))
    return model, {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.randint(8, (8,))}


BUILD = {"llama": llama, "resnet": resnet}
COLUMNS = {"llama": ["*.[qkv]_proj.*", "*.gate_proj.*", "*.up_proj.*"], "resnet": ["*.layers.0.layer.0.*"]}
ROWS = {"llama": ["*.o_proj.*", "*.down_proj.*"], "resnet": ["*.layers.0.layer.1.convolution.*"]}


def tensor_plan(name, before=""):
    return dict.fromkeys(COLUMNS[name], before + "S0") | dict.fromkeys(ROWS[name], before + "S1")


def fresh(name, dtype=torch.bfloat16):
    torch.manual_seed(0)
    model, batch = BUILD[name]()
    batch = {key: t.bfloat16().to(dtype) if t.is_floating_point() else t for key, t in batch.items()}
    return model.bfloat16().to(dtype), batch


def train(model, step, compiles=False):
    """Each step's loss and gradients. The rate is small, since rounding soon parts two fast runs."""
    optimizer, history = torch.optim.SGD(model.parameters(), 0.01, fused=True), []
    for number in range(EAGER_STEPS + COMPILED_STEPS):
        if compiles and number == EAGER_STEPS:
            model = sw.compile(model, fullgraph=True)
        loss = step(model)
        optimizer.step()
        history.append([loss.detach(), *(p.grad for p in model.parameters())])
        optimizer.zero_grad()
    assert not compiles or sw.graphs(model)
    return [[sw.full(tensor).float().cpu() for tensor in tensors] for tensors in history]


def distance(got, want):
    return torch.stack([(a - b).norm() for a, b in zip(got, want, strict=True)])


@functools.cache
def one_device(name):
    """The run in float32, and how far from it bfloat16 is on one device."""

    def run(dtype):
        model, batch = fresh(name, dtype)

        def step(model):
            loss = model(**{key: tensor.cuda() for key, tensor in batch.items()}).loss.float()
            loss.backward()
            return loss

        return train(model.cuda(), step)

    exact = run(torch.float32)
    return exact, torch.stack(list(map(distance, run(torch.bfloat16), exact))).amax(0)


def assert_trains_alike(name, model, batch):
    exact, rounding = one_device(name)
    history = train(model, lambda model: sw.step(model, **batch), compiles=True)
    labels = ["loss", *dict(model.named_parameters())]
    for number, (got, want) in enumerate(zip(history, exact, strict=True)):
        sizes = torch.stack([tensor.norm() for tensor in want])
        excess = distance(got, want) / (2.5 * rounding + 0.01 * sizes)
        assert excess.max() <= 1, f"step {number}: {labels[excess.argmax()]} is {excess.max():.2f} too far"


def own_part(batch, mesh, inputs):
    return {key: t[sw.local_slices(t.shape, mesh, inputs.get(key, "R"))] for key, t in batch.items()}


def train_a_pipeline(mesh, name):
    mesh, (model, batch) = mesh_of("cuda", pp=mesh.size()), fresh(name)
    sw.parallelize(model, mesh, sw.plan(copy.deepcopy(model), mesh, kwargs=batch, micro_batches=4))
    assert_trains_alike(name, model, batch)


def train_on_one_axis(mesh, name, strategy):
    """A ResNet's sequence is its height. For the ring, it is split by width, and halos go round."""
    if strategy == "pipeline":
        return train_a_pipeline(mesh, name)
    strict()
    model, batch = fresh(name)
    along = dict.fromkeys(batch, "S1") if name == "llama" else {"pixel_values": "S2"}
    plan, inputs = {
        "data": ({}, dict.fromkeys(batch, "S0")),
        "zero2": ({"*": "F0"}, dict.fromkeys(batch, "S0")),
        "zero3": ({"*": "F0"}, dict.fromkeys(batch, "S0")),
        "tensor": (tensor_plan(name), {}),
        "sequence": (tensor_plan(name), along),
        "ring": ({}, along if name == "llama" else {"pixel_values": "S3"}),
    }[strategy]
    if strategy == "ring":
        os.environ["SHARDWRIGHT_ATTENTION"] = "ring"
    sw.parallelize(model, mesh, plan, inputs or None)
    for parameter in model.parameters() if strategy == "zero2" else ():
        torch.ops.shardwright.keep_gathered(parameter)
    assert_trains_alike(name, model, own_part(batch, mesh, inputs))


# Each strategy meets both numbers of ranks and both allocators; an allocator knows nothing of ranks.
@MODELS
@STRATEGIES
def test_two_ranks(mesh, name, strategy):
    train_on_one_axis(mesh, name, strategy)


@MODELS
@STRATEGIES
@pytest.mark.mesh((4,))
@pytest.mark.allocator("caching")
def test_four_ranks(mesh, name, strategy):
    train_on_one_axis(mesh, name, strategy)


@MODELS
@pytest.mark.mesh((2, 2))
@pytest.mark.allocator("native", "caching")
def test_two_axes(mesh, name):
    strict()
    model, batch = fresh(name)
    inputs = dict.fromkeys(batch, "S0,R")
    sw.parallelize(model, mesh, tensor_plan(name, "F0,") | {"*": "F0,R"}, inputs)
    assert_trains_alike(name, model, own_part(batch, mesh, inputs))
