import os

import pytest
import torch
import torch.nn.functional as F

from support import check, randn, strict


def operands(heads, key_heads, queries, keys, length=11):
    shapes = [(2, heads, length, 8), (2, key_heads, length, 8), (2, key_heads, length, 8)]
    return [(randn(*shape).float(), p) for shape, p in zip(shapes, (queries, keys, keys), strict=True)]


@pytest.mark.mesh((2,), (3,))
@pytest.mark.parametrize("method", ["auto", "ring"])
@pytest.mark.parametrize(("heads", "key_heads"), [(6, 6), (12, 6), (5, 5), (2, 1)])
def test_split_sequence(mesh, method, heads, key_heads):
    strict()
    os.environ["SHARDWRIGHT_ATTENTION"] = method
    mask = (torch.rand(2, 1, 11, 11) < 0.3).to(mesh.device_type)
    mask[:, :, :, 0] = True
    for options in (
        {},
        {"is_causal": True},
        {"attn_mask": mask},
        {"attn_mask": mask[0, 0, :1], "scale": 0.2},
    ):

        def attend(q, k, v, options=options):
            return F.scaled_dot_product_attention(q, k, v, enable_gqa=heads != key_heads, **options)

        for queries, keys in (("S2", "S2"), ("S2", "R"), ("R", "S2"), ("S2[2@1+3@0]", "S2"), ("S1", "S1")):
            check(attend, mesh, *operands(heads, key_heads, queries, keys))


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("placements", ["S2,S2", "S1,S2", "S0,S2"])
@pytest.mark.parametrize("heads", [3, 4])
def test_two_axes(mesh, placements, heads):
    strict()

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    check(attend, mesh, *operands(heads, heads, placements, placements, length=3))
    check(attend, mesh, *operands(heads, heads, placements, placements))


@pytest.mark.cpu_only
@pytest.mark.mesh((4,))
def test_a_ring_brings_one_piece_of_the_keys_at_a_time(mesh):
    log = check(F.scaled_dot_product_attention, mesh, *operands(1, 1, "S2", "S2", length=16)).forward
    assert [event.bytes for event in log] == [2 * 4 * 8 * 4] * 6


@pytest.mark.cpu_only
def test_rows_that_see_no_key(mesh):
    mask = torch.ones(11, 11, dtype=torch.bool).tril(-3)
    check(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask), mesh, *operands(1, 1, "S2", "S2"))


def test_the_fused_encoder_layer_keeps_a_split_batch(mesh):
    strict()
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, device=mesh.device_type).eval()
    assert len(check(torch.no_grad()(layer), mesh, (torch.randn(3, 5, 8), "S0"), grad=False).forward) == 0


def test_a_ring_keeps_an_infinite_value(mesh):
    os.environ["SHARDWRIGHT_ATTENTION"] = "ring"
    query, key, value = randn(1, 2, 6, 8), randn(1, 2, 6, 8), randn(1, 2, 6, 8)
    value[0, 0, 1, 2], value[0, 1, 4, 3] = -torch.inf, torch.inf
    check(F.scaled_dot_product_attention, mesh, (query, "S2"), (key, "S2"), (value, "S2"), grad=False)
    # No query sees the first piece of the keys, which has an infinite value.
    key[0, 0, :3, 0] = -torch.inf
    check(F.scaled_dot_product_attention, mesh, (query.abs(), "S2"), (key, "S2"), (value, "S2"), grad=False)


@pytest.mark.mesh((3,))
def test_queries_whose_features_were_split_into_thin_pieces(mesh):
    def repeated(query, key):
        return F.scaled_dot_product_attention(query.unsqueeze(2).expand(2, 3, 2, 8), key, key)

    def mixed(first, turned, key):
        query = torch.addcmul(first, turned.permute(2, 0, 3, 1), first.detach())
        return F.scaled_dot_product_attention(query, key, key)

    check(repeated, mesh, (randn(2, 3, 8), "S2/2"), (randn(2, 3, 2, 8), "R"))
    check(mixed, mesh, (randn(6, 3, 8, 5), "S3"), (randn(3, 5, 6, 8), None), (randn(6, 3, 2, 5), "R"))
