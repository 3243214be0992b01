"""Tables as text."""

from collections.abc import Container, Iterable, Sequence


def table(rows: Iterable[Sequence[str]], numeric: Container[int]) -> str:
    """Aligns the cells in columns, and those whose positions are in `numeric` to the right."""
    columns = []
    for k, column in enumerate(zip(*rows, strict=True)):
        width = max(map(len, column))
        columns.append([cell.rjust(width) if k in numeric else cell.ljust(width) for cell in column])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
