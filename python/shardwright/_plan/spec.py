"""A plan for one model on one mesh. docs/reference/plans.md describes its file."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._core.errors import InputError, checking
from .._core.mesh import axes_of, mesh, mesh_name
from .._core.ops import ops
from .._core.placements import Placements, PlacementsLike
from .._model.globs import resolve


class TensorPlan(NamedTuple):
    """For a parameter or an input."""

    shape: tuple[int, ...]
    placements: Placements  #: with no word for a pipeline's axis
    keep_gathered: bool = False
    stage: Literal["first", "last", "all"] | None = None  #: by default, its block's


class BlockPlan(NamedTuple):
    stage: int
    recompute: bool
    input: Placements | None  #: where its first tensor argument is moved


@dataclasses.dataclass(frozen=True)
class PlanSpec:
    """What sw.parallelize carries out. Each dict is by name, in the model's order."""

    axes: dict[str, int]
    parameters: dict[str, TensorPlan]  #: any other is replicated, until sw.compile lays it out
    inputs: dict[str, TensorPlan] = dataclasses.field(default_factory=dict)
    blocks: dict[str, BlockPlan] = dataclasses.field(default_factory=dict)
    pipeline_axis: str | None = None
    micro_batches: int = 1
    schedule: Literal["1f1b", "gpipe", "interleaved", "zero_bubble", "zero_bubble_v"] = "1f1b"
    offload: tuple[str, ...] = ()

    @staticmethod
    def from_globs(model: nn.Module, axes: dict[str, int], globs: Mapping[str, PlacementsLike]) -> "PlanSpec":
        chosen = resolve(model, axes, globs)
        entries = {
            n: TensorPlan(tuple(p.shape), chosen[p]) for n, p in model.named_parameters() if p in chosen
        }
        for name, entry in entries.items():
            if entry.placements.has_pending:
                raise InputError(f"{name}: a parameter cannot be a pending sum (P). Use R, S or F.")
        return PlanSpec(axes, entries)

    @staticmethod
    def from_file(contents: Mapping[str, Any]) -> "PlanSpec":
        """`contents` are as the plugin writes them, after checking them."""

        def tensors(key: str) -> dict[str, TensorPlan]:
            return {
                e["name"]: TensorPlan(
                    tuple(e["shape"]), Placements.parse(e["placements"]), "keep_gathered" in e, e.get("stage")
                )
                for e in contents[key]
            }

        return PlanSpec(
            {axis["name"]: axis["size"] for axis in contents["mesh"]},
            tensors("parameters"),
            tensors("inputs"),
            {
                b["name"]: BlockPlan(
                    b["stage"], b["recompute"], b.get("input") and Placements.parse(b["input"])
                )
                for b in contents["blocks"]
            },
            contents["pipeline_axis"],
            contents["micro_batches"],
            contents["schedule"],
            tuple(contents.get("offload", ())),
        )

    def choices(self) -> list[str]:
        """All of it in short lines, for ranks to compare."""
        return [
            f"{field} {item}"
            for field, value in vars(self).items()
            for item in (value.items() if isinstance(value, dict) else [value])
        ]


class Prediction(NamedTuple):
    """What a step should take on the busiest rank. The last four add up to `peak_bytes`."""

    step_seconds: float
    traffic_bytes: float
    peak_bytes: float
    parameter_bytes: float
    gradient_bytes: float
    optimizer_bytes: float
    activation_bytes: float


class Plan(Mapping[str, str]):
    """How one model runs on one mesh: placements, recomputation, micro-batches and pipeline stages.

    `sw.plan` and `sw.import_plan` make one, and `sw.parallelize` applies it. It prints as a table, and maps
    each parameter's name to its placements.

    Args:
        document: The contents of a plan file, as `to_dict` returns them.
    """

    def __init__(self, document: Mapping[str, Any]) -> None:
        with checking():
            self._text = ops.check_plan(json.dumps(document))
        contents = self.to_dict()
        self._placements: dict[str, str] = {e["name"]: e["placements"] for e in contents["parameters"]}
        self._predicted = Prediction(**contents["predicted"]) if "predicted" in contents else None
        self.spec = PlanSpec.from_file(contents)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Reads the file at `path`, which `save` wrote."""
        with checking():
            return cls(json.loads(ops.read_plan(os.fspath(path))))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan to `path` as JSON. If that fails, an earlier file stays whole."""
        with checking():
            ops.write_plan(self._text, os.fspath(path))

    def to_dict(self) -> dict[str, Any]:
        """A copy of the file's contents, to edit and pass to `Plan`."""
        return dict(json.loads(self._text))

    @property
    def axes(self) -> dict[str, int]:
        """The size of each axis of the mesh, by name."""
        return dict(self.spec.axes)

    @property
    def predicted(self) -> Prediction | None:
        """The search's estimates for the busiest rank, or `None` for an imported plan.

        Its fields are `step_seconds`, `traffic_bytes`, `peak_bytes`, and the parts of that peak:
        `parameter_bytes`, `gradient_bytes`, `optimizer_bytes` and `activation_bytes`.
        """
        return self._predicted

    def make_mesh(self, device: str | None = None) -> DeviceMesh:
        """Calls `sw.mesh` with the plan's axes and this `device`. Every rank must call this."""
        return mesh(device=device, timeout=None, **self.axes)

    def check(self, model: nn.Module, device_mesh: DeviceMesh) -> None:
        """Raises `InputError`, naming the first difference, unless the plan is for this model and mesh."""
        mesh_name(device_mesh)
        axes, shapes = axes_of(device_mesh), {name: p.shape for name, p in model.named_parameters()}
        with checking():
            ops.match_plan(self._text, list(axes), list(axes.values()), list(shapes), list(shapes.values()))
        modules = dict(model.named_modules())
        for name in (name for name in self.spec.blocks if name not in modules):
            raise InputError(
                f"the plan was made for another model: this one lacks {name!r}. Plan again for this model."
            )

    # A checkpoint holds a plan as the text of its file, which every later release reads.
    def __getstate__(self) -> dict[str, str]:
        return {"_text": self._text}

    def __setstate__(self, state: Mapping[str, str]) -> None:
        vars(self).update(vars(Plan(json.loads(state["_text"]))))

    def __getitem__(self, name: str) -> str:
        return self._placements[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._placements)

    def __len__(self) -> int:
        return len(self._placements)

    def __eq__(self, other: object) -> bool:
        return self._text == other._text if isinstance(other, Plan) else super().__eq__(other)

    def __repr__(self) -> str:
        return ops.plan_table(self._text)
