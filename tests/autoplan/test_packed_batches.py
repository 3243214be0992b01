"""Batches whose images or patches are packed apart from their rows, cut into micro-batches."""

import copy
import types
import warnings

import pytest
import torch
from autoplan.steps import Chain, assert_steps_alike, staged
from plans import mesh_of
from torch import nn

import shardwright as sw
from support import randn

pytestmark = pytest.mark.sends


def with_images(*counts):
    ids = torch.randint(3, 30, (len(counts), 8))
    for row, count in enumerate(counts):
        ids[row, 1 : 1 + 3 * count] = torch.tensor([37, 35, 38] * count, dtype=torch.long)
    batch = {"input_ids": ids, "labels": ids.clone(), "mm_token_type_ids": (ids == 35).int()}
    images = {
        "pixel_values": torch.randn(4 * sum(counts), 12),
        "image_grid_thw": torch.tensor([[1, 2, 2]] * sum(counts)),
    }
    return batch | (images if sum(counts) else {})


@pytest.mark.filterwarnings("ignore:.*(without its values|has no sharding rule)")
def test_images_whose_features_enter_several_layers(mesh):
    transformers = pytest.importorskip("transformers")
    text = {
        "vocab_size": 40,
        "hidden_size": 12,
        "intermediate_size": 8,
        "num_hidden_layers": 3,
        "head_dim": 12,
    }
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "initializer_range": 0.3}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 2, 2], "rope_theta": 100.0}
    vision = {"depth": 2, "hidden_size": 8, "intermediate_size": 8, "out_hidden_size": 12, "num_heads": 2}
    vision |= {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16}
    marks = {
        "image_token_id": 35,
        "video_token_id": 36,
        "vision_start_token_id": 37,
        "vision_end_token_id": 38,
    }
    vision["deepstack_visual_indexes"] = [0, 1]
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **marks)
    model = transformers.Qwen3VLForConditionalGeneration(config)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*uncut")
        pair = staged(mesh, model, (), with_images(2, 1), [0, 0, 0, 0, 1, 2, 3], "interleaved")
    for counts in ((2, 1), (0, 2), (1, 0, 0, 2), (0, 0)):
        assert_steps_alike(*pair, kwargs=with_images(*counts))


class Captioning(nn.Module):
    """Takes its images packed, as the models of transformers do."""

    config = types.SimpleNamespace(image_token_id=35)

    def __init__(self, kind):
        super().__init__()
        self.kind, self.embed, self.see = kind, nn.Embedding(40, 4), nn.Linear(48, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))

    def forward(self, input_ids, labels, pixel_values=None, **_):
        x, penalty = self.embed(input_ids), 0
        if pixel_values is not None:
            images = pixel_values.view(-1, 48)
            seen = self.see(images[images.any(1)] if self.kind == "padded" else images)
            if len(seen) != (input_ids == 35).sum():
                raise ValueError("images and tokens do not match")
            if self.kind == "mixes" and self.training:
                seen = seen - seen.mean(0)
            if self.kind == "counts":
                seen = seen + torch.arange(len(seen), device=x.device)[:, None]
            penalty = seen.square().mean() if self.kind == "penalizes" else 0
            x = x.masked_scatter((input_ids == 35)[..., None], seen)
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(x.flatten(0, 1), labels.flatten() % 4) + penalty


def test_images_may_be_padded_to_one_for_each_row(mesh):
    def batch(*counts):
        images = torch.randn(4, 48) * torch.tensor(counts)[:, None]
        return with_images(*counts) | {"pixel_values": images, "image_grid_thw": torch.ones(4, 3)}

    mesh, model = mesh_of(mesh.device_type, pp=2), Captioning("padded")
    plan = sw.plan(model, mesh, (), batch(1, 1, 1, 1), micro_batches=4)
    reference = copy.deepcopy(model.to(mesh.device_type))
    sw.parallelize(model, mesh, plan)
    for counts in ((1, 1, 1, 1), (1, 1, 0, 0), (0, 1, 1, 1)):
        assert_steps_alike(model, reference, kwargs=batch(*counts))


@pytest.mark.parametrize("axis", ["pp", "dp"])
@pytest.mark.parametrize("kind", ["plain", "mixes", "counts", "penalizes"])
def test_packed_images_are_cut_only_if_they_keep_to_their_rows(mesh, kind, axis):
    mesh, model, batch = mesh_of(mesh.device_type, **{axis: 2}), Captioning(kind), with_images(2, 0, 1, 1)
    plan = sw.plan(model, mesh, (), batch, micro_batches=2, **({"inputs": "S0"} if axis == "dp" else {}))
    reference = copy.deepcopy(model.to(mesh.device_type))
    sw.parallelize(model, mesh, plan)
    assert_steps_alike(model, reference, kwargs=batch, uncut=None if kind == "plain" else "uncut")


def test_images_that_are_as_many_as_the_rows_by_chance(mesh):
    def program(m, x, images):
        x = x.clone()
        x[x[..., 0] > 9] = m.stem(images)
        return m.loss(m.through(x))

    def batch(*counts):
        x = randn(4, 2, 4)
        x[..., 0] = 10 * (torch.arange(2) < torch.tensor(counts)[:, None])
        return x, randn(4, 4)

    pair = staged(mesh, Chain(program).double(), batch(1, 1, 1, 1))
    for counts in ((1, 1, 1, 1), (2, 1, 0, 1)):
        assert_steps_alike(*pair, batch(*counts), uncut="uncut")


@pytest.mark.parametrize("axis", ["pp", "dp"])
def test_flattened_patches_follow_their_rows(mesh, axis):
    def program(m, x, patches):
        return m.loss(m.through(torch.cat([m.stem(patches).view(len(x), -1, 4), x], 1)))

    mesh, model = mesh_of(mesh.device_type, **{axis: 2}), Chain(program).double()
    plan = sw.plan(model, mesh, (randn(4, 2, 4), randn(12, 4)), micro_batches=2)
    reference = copy.deepcopy(model.to(mesh.device_type))
    sw.parallelize(model, mesh, plan, inputs="S0" if axis == "dp" else None)

    def own(tensor):
        return tensor.chunk(2)[mesh.get_local_rank()] if axis == "dp" else tensor

    for patches in (3, 5):
        assert_steps_alike(model, reference, (randn(4, 2, 4), randn(4 * patches, 4)), own=own)
