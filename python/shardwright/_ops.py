"""Loads the plugin."""

import torch

from ._library import check_torch, library_path

check_torch()
torch.ops.load_library(library_path())
ops = torch.ops.shardwright
