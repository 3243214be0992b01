"""Which parameters a dict of globs names, and where it puts them."""

import bisect
import difflib
import fnmatch
import functools
import re
import sys
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from .._core.errors import InputError, checking
from .._core.placements import Placements, PlacementsLike, as_text
from .styles import Style, on_head_borders, style_in


def resolve(
    model: nn.Module, axes: Mapping[str, int], globs: Mapping[str, PlacementsLike]
) -> dict[Tensor, Placements]:
    """The placements of the parameters that a glob names. The first glob to name one wins.

    A glob names the parameters whose whole names it matches. If there are none, it names the modules and
    parameters whose names it matches whole or from any dot on: a wrapper such as peft's puts its own names in
    front. A module stands for its own parameters, without its children's.
    """
    parameters: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))
    whole_names = _Names(parameters, from_dots=False)
    name_ends = functools.cache(lambda: _Names([*modules, *parameters], from_dots=True))
    chosen: dict[str, Placements] = {}
    styled: dict[str, bool] = {}
    by_parent: dict[str, dict[str, tuple[Style, Placements, Tensor]]] = {}
    for glob, value in globs.items():
        text = as_text(value)
        names = [glob] if glob in parameters else whole_names.matching(glob)
        names = names or name_ends().matching(glob)
        if style := style_in(glob, text, list(axes)):
            styled[glob] = bool(names)
        placed = [
            (name, *pair) for name in names for pair in _placed(modules, parameters, name, style or text)
        ]
        if not placed and not style:
            raise InputError(f"the plan's {glob!r} matches no parameter. {_suggest(glob, list(parameters))}")
        for name, label, words in placed:
            with checking(label):
                placements = Placements.parse(words)
            if style and label not in chosen:
                parent = ".".join(name.split(".")[: -1 if name in modules else -2])
                by_parent.setdefault(parent, {})[label] = style, placements, parameters[label]
            chosen.setdefault(label, placements)
    for parent, layers in by_parent.items():
        chosen |= on_head_borders(modules[parent], layers, list(axes.values()))
    # A model's own plan may name layers that this configuration leaves out.
    if styled and not any(styled.values()):
        raise InputError(
            f"the plan's {next(iter(styled))!r} matches no module. Pass this model's own tp_plan."
        )

    first: dict[Tensor, str] = {}
    for name, placements in chosen.items():
        if chosen[other := first.setdefault(parameters[name], name)] != placements:
            raise InputError(
                f"{other} and {name} are one tied parameter, but the plan places them as "
                f"{chosen[other]} and {placements}. Give them the same placements."
            )
    return {parameter: chosen[name] for parameter, name in first.items()}


class _Names:
    """Sorted, so that a glob tries only those that begin as it does. A plan may have one for each layer."""

    def __init__(self, names: Iterable[str], from_dots: bool) -> None:
        self.names = list(names)
        self.texts = sorted(
            (name[start:], k)
            for k, name in enumerate(self.names)
            for start in [0, *(dot.end() for dot in re.finditer(r"\.", name) if from_dots)]
        )

    def matching(self, glob: str) -> list[str]:
        """In the model's order."""
        head = re.split(r"[*?[]", glob, maxsplit=1)[0]
        first, end = (bisect.bisect_left(self.texts, (text,)) for text in (head, head + chr(sys.maxunicode)))
        found = {k for text, k in self.texts[first:end] if fnmatch.fnmatchcase(text, glob)}
        return [self.names[k] for k in sorted(found)]


def _placed(
    modules: Mapping[str, nn.Module], parameters: Mapping[str, Tensor], name: str, value: Style | str
) -> Iterator[tuple[str, str]]:
    """The name and the placements of each parameter that `name` stands for."""
    labels = [name]
    if name in modules:
        adapted = isinstance(value, Style) and hasattr(modules[name], "base_layer")
        parts = value.lora_parts if isinstance(value, Style) and adapted else ("",)
        own = modules[name].named_parameters(recurse=adapted, remove_duplicate=False)
        labels = [f"{name}.{label}" if name else label for label, _ in own if label.startswith(parts)]
    for label in labels:
        owner = modules[label.rpartition(".")[0]]
        words = value if isinstance(value, str) else value.placements(owner, label, parameters[label])
        if words is not None:
            yield label, words


def _suggest(glob: str, names: list[str]) -> str:
    """Compares the glob with every run of as many name parts as it has."""
    wanted = glob.strip("*.")[:200]
    length = wanted.count(".") + 1
    runs = {}
    for name in reversed(names):
        parts = name.split(".")
        runs.update({".".join(parts[k : k + length]): name for k in range(max(len(parts) - length, 0) + 1)})
    nearest = difflib.get_close_matches(wanted, runs, n=1, cutoff=0)
    return f"The nearest is {runs[nearest[0]]!r}." if nearest else "The model has none; pass an empty plan."
