"""The pool of test ranks."""

import warnings

import pytest
import ranks


def warn_on_the_last_rank(mesh):
    if mesh.get_rank() == 1:
        warnings.warn("[shardwright] only here", stacklevel=1)


def test_a_ranks_warning_reaches_the_test():
    with pytest.warns(UserWarning, match="only here"):
        assert not ranks.job(warn_on_the_last_rank, 2)
