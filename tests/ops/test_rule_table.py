"""The table of rules names each operator once, names only real ones, and gives every kernel factors."""

import collections

import pytest
import torch

import shardwright  # noqa: F401

#: Names that only some of the supported releases of PyTorch have.
ONLY_BEFORE = {"aten::cholesky": "2.16"}
ONLY_AFTER = dict.fromkeys(["aten::linalg_matrix_sqrth", "aten::linalg_polar"], "2.16")
ONLY_AFTER |= dict.fromkeys(
    ["aten::_upsample_lanczos2d_aa.", "aten::_upsample_lanczos2d_aa_backward"], "2.16"
)


def operators():
    return [name.partition(".")[::2] for name in torch._C._dispatch_get_all_op_names()]


def faults(names):
    """A name is an operator with all its overloads and in-place forms, or one overload after a dot."""
    known = set()
    for name, overload in operators():
        for base in (name, name.removesuffix("_")):
            known |= {base, f"{base}.{overload}"}
    known |= {name for name, release in ONLY_BEFORE.items() if torch.__version__ >= release}
    known |= {name for name, release in ONLY_AFTER.items() if torch.__version__ < release}
    doubled = [f"{name} is doubled" for name, count in collections.Counter(names).items() if count > 1]
    return doubled + [f"{name} names nothing" for name in names if name not in known]


def test_every_name_is_an_operator_and_stands_once():
    names = torch.ops.shardwright.rule_names()
    assert len(names) > 400
    assert faults(names) == []


@pytest.mark.parametrize(
    ("extra", "fault"),
    [("aten::mm", "is doubled"), ("aten::matmull", "names nothing"), ("aten::mm.Tensor", "names nothing")],
)
def test_a_bad_name_is_found(extra, fault):
    assert faults([*torch.ops.shardwright.rule_names(), extra]) == [f"{extra} {fault}"]


def test_every_kernel_declares_its_factors():
    ours = [op for op in operators() if op[0].startswith(("aten::", "shardwright::"))]
    assert [op for op in ours if torch.ops.shardwright.lacks_factors(*op)] == []
