"""The comparisons that sw.verify makes, and how much of each difference is rounding."""

import dataclasses
import itertools
from collections.abc import Callable

from torch import Tensor

from ..._core.closeness import NUDGES, UNLIKE, Gap, Precision, allowance, gap_between
from ..._core.ops import ops
from .borders import Key
from .ranks import Ranks
from .shelf import Kept, Shelf


@dataclasses.dataclass
class Finding:
    module: str  #: whose own code made the value
    what: str
    backward: bool
    precision: Precision
    order: int
    gap: Gap = Gap()  # noqa: RUF009
    moved: Gap = Gap()  # noqa: RUF009
    rank: int | None = None  #: where the gap is widest, if the ranks' copies disagree
    remark: str = ""  #: what is wrong, if no number says it

    @property
    def allowed(self) -> Gap:
        return allowance(self.precision, self.moved)

    @property
    def share(self) -> float:
        return self.gap.share_of(self.allowed)

    def may_be_rounding(self, nudges: int) -> bool:
        """Further nudges find rare jumps, which are small, or allow a few times more."""
        hopeless = nudges >= 2 and self.gap.overall > max(0.01, 30 * self.allowed.overall)
        return self.share > 1 and self.gap != UNLIKE and not hopeless


def _wider(one: Finding, other: Finding) -> Finding:
    best = max(one, other, key=lambda finding: finding.share)
    return dataclasses.replace(best, moved=one.moved.widest(other.moved))


class Findings:
    """One device's value is the first rank's, so a rank that computes wrongly cannot vouch for itself."""

    def __init__(self, ranks: Ranks, shelf: Shelf) -> None:
        self.ranks, self.shelf = ranks, shelf
        self.all: dict[Key, Finding] = {}
        self.clock = itertools.count()
        #: The expected values that this rank found beyond the fixed allowance.
        self.expected: dict[Key, Kept] = {}
        #: While nudged steps run: what is still in doubt on some rank.
        self.doubted: set[Key] | None = None

    def needs(self, key: Key) -> bool:
        return self.doubted is None or key in self.doubted

    def refute(self, key: Key, finding: Finding, remark: str) -> None:
        if self.doubted is None:
            self.all[key] = dataclasses.replace(finding, gap=UNLIKE, remark=remark)

    def compare(
        self,
        key: Key,
        finding: Finding,
        kept: Kept | None,
        got: Tensor,
        want: Tensor,
        nonfinite: str = "alike",
    ) -> bool:
        """Whether the whole tensors have one form. Every rank must call this. `got` is from `kept`."""
        forms = ops.describe(got), ops.describe(want)
        fits, all_compare = forms[0] == forms[1], kept is not None and not kept.replicas_agree
        if not self.needs(key):
            return fits
        if (kept and not kept.shapes_agree) or (all_compare and not self.ranks.agree(forms)):
            self.refute(key, finding, "has another shape on each rank")
            return False
        if not (all_compare or self.ranks.is_first):
            return fits
        if not fits:
            self.refute(key, finding, "is {} here, but {} on one device".format(*forms))
            return False
        want = self.ranks.from_first(want) if all_compare else want
        if self.doubted is None:
            finding.gap = gap_between(got.to(want.device), want, finding.precision, nonfinite)
            finding.remark = "has NaN or infinity in other places" if finding.gap == UNLIKE else ""
            finding.rank = self.ranks.rank if all_compare else None
            self.all[key] = finding
            if finding.share > 1 and finding.gap != UNLIKE:
                self.expected[key] = self.shelf.keep(want)
        elif key in self.expected:
            first, before = self.all[key], self.expected[key].whole()
            first.moved = first.moved.widest(gap_between(want, before, first.precision, "ignored"))
        return True

    def merged(self) -> dict[Key, Finding]:
        """The same on all ranks."""
        return self.ranks.merged(
            self.all, lambda a, b: a | {key: _wider(a.get(key, own), own) for key, own in b.items()}
        )

    def calibrate(self, nudged_step: Callable[[int], None]) -> list[Finding]:
        """Repeats the expected step with nudged values while that may explain a difference."""
        found = self.merged()
        for done, seed in enumerate(NUDGES):
            self.ranks.require_room(self.shelf)
            self.doubted = {key for key, own in found.items() if own.may_be_rounding(done)}
            if not self.doubted:
                break
            nudged_step(seed)
            found = self.merged()
        return sorted(found.values(), key=lambda finding: finding.order)
