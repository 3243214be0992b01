"""Write a PyTorch model for one device, run it on N. docs/reference/api.md describes these names."""

from . import allocator
from ._checkpoint.export import save_pretrained
from ._checkpoint.hub_models import from_pretrained
from ._checkpoint.load import load
from ._checkpoint.pretrained import load_pretrained
from ._checkpoint.save import save
from ._checkpoint.stored import has_checkpoint
from ._compat import patches as _patches  # noqa: F401 (it waits for the first mesh)
from ._compat.dtensor import from_dtensor, to_dtensor
from ._compile.api import compile, graphs
from ._compile.save_rank import save_rank
from ._core.custom import all_to_all, check_rule, local_map, register_rule
from ._core.errors import InputError
from ._core.job import CheckpointError
from ._core.library import cmake_prefix_path, library_path
from ._core.mesh import mesh, mesh_name, virtual_mesh
from ._core.tensors import from_local, full, is_sharded, local, local_slices, placements, reshard, shard
from ._inspect.check import check_ranks
from ._inspect.explain import Explanation, explain, visualize
from ._inspect.traffic import Collective, Traffic, traffic
from ._inspect.verify.api import verify
from ._inspect.verify.report import Verification
from ._model.construct import initialize, meta_parameters
from ._model.parallelize import parallelize
from ._model.replan import replan
from ._plan.search import import_plan, plan
from ._plan.spec import Plan
from ._plan.step import step

__all__ = [
    "CheckpointError",
    "Collective",
    "Explanation",
    "InputError",
    "Plan",
    "Traffic",
    "Verification",
    "all_to_all",
    "allocator",
    "check_ranks",
    "check_rule",
    "cmake_prefix_path",
    "compile",
    "explain",
    "from_dtensor",
    "from_local",
    "from_pretrained",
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
    "replan",
    "reshard",
    "save",
    "save_pretrained",
    "save_rank",
    "shard",
    "step",
    "to_dtensor",
    "traffic",
    "verify",
    "virtual_mesh",
    "visualize",
]
