"""A plan for one model on one mesh. docs/plans.md describes its file."""

import contextlib
import copy
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._core.mesh import mesh, mesh_name
from .._core.ops import ops


class Prediction(NamedTuple):
    """For the busiest rank. The last four add up to the peak."""

    step_seconds: float
    traffic_bytes: float
    peak_bytes: float
    parameter_bytes: float
    gradient_bytes: float
    optimizer_bytes: float
    activation_bytes: float


@contextlib.contextmanager
def planner_errors() -> Iterator[None]:
    if not hasattr(ops, "check_plan"):
        raise RuntimeError(
            "[shardwright] this build has no planner. Install nlohmann-json3-dev, and build it again."
        )
    try:
        yield
    except RuntimeError as error:
        raise ValueError(f"[shardwright] {str(error).removeprefix('[shardwright] ')}") from None


def axes_of(device_mesh: DeviceMesh) -> dict[str, int]:
    mesh_name(device_mesh)
    names = device_mesh.mesh_dim_names or [f"axis{k}" for k in range(device_mesh.ndim)]
    return dict(zip(names, device_mesh.shape, strict=True))


class Plan(Mapping[str, str]):
    """Maps each parameter's name to its placements, and prints as a table. It is built from the contents of
    a plan file."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        with planner_errors():
            self._text: str = ops.check_plan(json.dumps(document))
        self._document: dict[str, Any] = json.loads(self._text)
        self._placements = {entry["name"]: entry["placements"] for entry in self._document["parameters"]}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        with planner_errors():
            return cls(json.loads(ops.read_plan(os.fspath(path))))

    def save(self, path: str | os.PathLike[str]) -> None:
        with planner_errors():
            ops.write_plan(self._text, os.fspath(path))

    def to_dict(self) -> dict[str, Any]:
        """A copy of the file's contents, to edit and pass to `Plan`."""
        return copy.deepcopy(self._document)

    @property
    def axes(self) -> dict[str, int]:
        return {axis["name"]: axis["size"] for axis in self._document["mesh"]}

    @property
    def predicted(self) -> Prediction | None:
        figures = self._document.get("predicted")
        return Prediction(**figures) if figures else None

    def make_mesh(self, device: str | None = None) -> DeviceMesh:
        return mesh(device=device, **self.axes)

    def check(self, model: nn.Module, device_mesh: DeviceMesh) -> None:
        """Raises ValueError, naming the first difference, unless the plan was made for these two."""
        axes, shapes = axes_of(device_mesh), {name: list(p.shape) for name, p in model.named_parameters()}
        with planner_errors():
            ops.match_plan(self._text, list(axes), list(axes.values()), list(shapes), list(shapes.values()))
        modules = dict(model.named_modules())
        for block in self._document["blocks"]:
            if block["name"] not in modules:
                raise ValueError(
                    f"[shardwright] the plan was made for another model: this one lacks {block['name']!r}. "
                    "Plan again for this model."
                )

    def __getitem__(self, name: str) -> str:
        return str(self._placements[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._placements)

    def __len__(self) -> int:
        return len(self._placements)

    def __eq__(self, other: object) -> bool:
        return self._text == other._text if isinstance(other, Plan) else super().__eq__(other)

    def __repr__(self) -> str:
        return str(ops.plan_table(self._text))
