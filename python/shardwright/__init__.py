"""Write a PyTorch model for one device, run it on N. docs/interface.md describes these names."""

from . import _dcp_writers, _patches, _save_methods, _wrappers, allocator
from ._check import check_ranks
from ._compile import compile, graphs
from ._compile_save import save_rank
from ._construct import initialize, meta_parameters
from ._custom import all_to_all, check_rule, local_map, register_rule
from ._dtensor import from_dtensor, to_dtensor
from ._explain import Explanation, explain, visualize
from ._export import save_pretrained
from ._job import CheckpointError
from ._library import cmake_prefix_path, library_path
from ._load import has_checkpoint, load
from ._mesh import mesh, mesh_name, virtual_mesh
from ._parallelize import parallelize
from ._plan import Plan
from ._planned import step
from ._planning import import_plan, plan
from ._pretrained import load_pretrained
from ._save import save
from ._tensors import from_local, full, is_sharded, local, local_slices, placements, reshard, shard
from ._traffic import Collective, Traffic, traffic

__all__ = [
    "CheckpointError",
    "Collective",
    "Explanation",
    "Plan",
    "Traffic",
    "all_to_all",
    "allocator",
    "check_ranks",
    "check_rule",
    "cmake_prefix_path",
    "compile",
    "explain",
    "from_dtensor",
    "from_local",
    "full",
    "graphs",
    "has_checkpoint",
    "import_plan",
    "initialize",
    "is_sharded",
    "library_path",
    "load",
    "load_pretrained",
    "local",
    "local_map",
    "local_slices",
    "mesh",
    "mesh_name",
    "meta_parameters",
    "parallelize",
    "placements",
    "plan",
    "register_rule",
    "reshard",
    "save",
    "save_pretrained",
    "save_rank",
    "shard",
    "step",
    "to_dtensor",
    "traffic",
    "virtual_mesh",
    "visualize",
]

_patches.install()
_wrappers.install()
_dcp_writers.install()
_save_methods.install()
