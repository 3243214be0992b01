"""Several ranks on one GPU, as `make test-gpu` runs them on a machine that has only one."""

import os
import subprocess
import sys

import pytest
import ranks

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

PROBE = """
import ranks, simgpu

assert ranks.cuda_backend(2) == ranks.NCCL
assert not simgpu.take_faults(everywhere=True)

ranks.as_own_host = lambda rank: {}
ranks.nccl_shares_gpus.cache_clear()
assert ranks.cuda_backend(2) == ranks.FALLBACK
assert "Duplicate GPU" in str(simgpu.take_faults(everywhere=True))
"""


def test_host_ids_let_nccl_share_a_gpu_and_without_them_gloo_takes_over():
    path = os.pathsep.join([os.environ["PYTHONPATH"], os.path.dirname(ranks.__file__)])
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "0", "PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, "-c", PROBE], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert "ranks that share a GPU use gloo" in done.stderr
