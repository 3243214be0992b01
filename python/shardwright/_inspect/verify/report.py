"""What sw.verify returns."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..table import table
from .findings import Finding

ROOT = "(model)"


class Difference(NamedTuple):
    """Of one module's comparisons in one direction, the first that fails, or else the closest call."""

    what: str
    error: float
    allowed: float
    rank: int | None
    remark: str

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed

    def __str__(self) -> str:
        place = "" if self.rank is None else f" on rank {self.rank}, whose copy is unlike another rank's"
        amount = f"is off by {self.error:.2g}{place}, where rounding explains {self.allowed:.2g}"
        return f"{self.what} {self.remark + place if self.remark else amount}"


class Row(NamedTuple):
    module: str
    forward: Difference | None
    backward: Difference | None

    @property
    def ok(self) -> bool:
        return all(own is None or own.ok for own in (self.forward, self.backward))


@dataclasses.dataclass(repr=False)
class Verification:
    """What `sw.verify` found, the same on every rank. It prints as a table, and is true if `ok`.

    Attributes:
        first: The name of the first module whose own code gives another value or gradient than on one device,
            or `None`. Forward comes before backward. The model itself has the name `""`.
        cause: What differs there, as a sentence.
        rows: One per module, with `module`, `ok`, `forward` and `backward`. The last two are `None` if there
            was nothing to compare, and otherwise have `what`, the relative `error`, and what is `allowed`.
        unchecked: Sentences that name each part of the step that could not be compared, and why.
    """

    first: str | None
    cause: str
    rows: list[Row]
    unchecked: list[str]

    @property
    def ok(self) -> bool:
        """Whether nothing differs by more than rounding."""
        return self.first is None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        cells = [("module", "forward", "allowed", "backward", "allowed", "")]
        for row in self.rows:
            name = (row.module if row.module.isprintable() else repr(row.module)) or ROOT
            cells.append((name, *_cells(row.forward), *_cells(row.backward), "ok" if row.ok else "DIFFERS"))
        verdict = f"The first module that differs from one device is {self.first or ROOT}: {self.cause}."
        lines = [f"Not compared: {text}." for text in self.unchecked]
        lines.append("No module differs from one device." if self.ok else verdict)
        return "\n".join([table(cells, numeric=(1, 2, 3, 4)), *lines])


def _cells(difference: Difference | None) -> tuple[str, str]:
    return ("-", "-") if difference is None else (f"{difference.error:.1e}", f"{difference.allowed:.1e}")


def _difference(findings: Sequence[Finding]) -> Difference | None:
    if not findings:
        return None
    finding = next((own for own in findings if own.share > 1), None) or max(findings, key=lambda f: f.share)
    gap, allowed = finding.gap, finding.allowed
    # The norms say more, unless only single elements are at fault.
    part = int(gap.overall <= allowed.overall and gap.worst > allowed.worst)
    what = f"an element of the {finding.what}" if part else f"the {finding.what}"
    return Difference(what, gap[part], allowed[part], finding.rank, finding.remark)


def report_of(modules: Iterable[str], findings: Sequence[Finding], unchecked: list[str]) -> Verification:
    """`findings` are in the order of the step."""
    grouped: dict[str, tuple[list[Finding], list[Finding]]] = {name: ([], []) for name in modules}
    for finding in findings:
        grouped.setdefault(finding.module, ([], []))[finding.backward].append(finding)
    rows = [Row(name, *map(_difference, own)) for name, own in grouped.items() if any(own)]
    first = next((finding for finding in findings if finding.share > 1), None)
    if first is None:
        return Verification(None, "", rows, unchecked)
    return Verification(first.module, str(_difference([first])), rows, unchecked)
