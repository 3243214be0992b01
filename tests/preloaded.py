"""What is imported once for all ranks of all pools. None of it may start CUDA, which a fork could not use."""

# ruff: noqa: F401

import contextlib
import sys

import pytest
import torch._dynamo.backends.common
import torch.distributed.checkpoint

import shardwright

# transformers imports torchao if it finds that, and torchao starts CUDA.
sys.modules["torchao"] = None
with contextlib.suppress(ImportError):
    import transformers.models.llama.modeling_llama
del sys.modules["torchao"]
