"""Write a PyTorch model for one device, run it on N. docs/interface.md describes these names."""

from . import _patches, allocator
from ._custom import all_to_all, check_rule, local_map, register_rule
from ._library import library_path
from ._mesh import mesh, mesh_name
from ._parallelize import parallelize
from ._tensors import from_local, full, is_sharded, local, local_slices, placements, reshard, shard
from ._traffic import Collective, Traffic, traffic

__all__ = [
    "Collective",
    "Traffic",
    "all_to_all",
    "allocator",
    "check_rule",
    "from_local",
    "full",
    "is_sharded",
    "library_path",
    "local",
    "local_map",
    "local_slices",
    "mesh",
    "mesh_name",
    "parallelize",
    "placements",
    "register_rule",
    "reshard",
    "shard",
    "traffic",
]

_patches.install()
