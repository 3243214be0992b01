"""Where the arrays of two runs differ by more than rounding."""

import numpy as np

from fuzz.programs import mentions

SINGLE = (np.float32, np.complex64)


def is_single_precision(program, expected):
    narrow = any(array.dtype in SINGLE for name, array in expected.items() if "random" not in name)
    return narrow or mentions(program, "float()", "float32")


def mismatches(expected, got, tolerance):
    """Yields the name of each array that differs, and a mask of where: None for another dtype or shape."""
    scale = None
    for name, want in expected.items():
        have = got.get(name)
        if have is None or have.dtype != want.dtype or have.shape != want.shape:
            yield name, None
        elif have.tobytes() == want.tobytes():
            continue
        elif want.dtype.kind not in "fc":
            yield name, np.asarray(have != want)
        else:
            if scale is None:
                numbers = np.concatenate([a.ravel() for a in expected.values() if a.dtype.kind in "fc"])
                scale = min(np.abs(numbers[np.isfinite(numbers)]).max(initial=1), 1e6)
            same = np.isclose(have, want, tolerance, tolerance * scale, equal_nan=True)
            if not same.all():
                yield name, ~np.asarray(same)


def difference(expected, got, tolerance):
    """None, or the kind of the first difference and its details."""
    for name, where in mismatches(expected, got, tolerance):
        if name not in got:
            return "missing", name
        have, want = got[name], expected[name]
        if where is None:
            return "type", f"{name}: {have.dtype}{have.shape} for {want.dtype}{want.shape}"
        have, want = have[where].ravel(), want[where].ravel()
        finite = np.all(np.isfinite(have) & np.isfinite(want))
        return "value" if finite else "nonfinite", f"{name}: {have[:3]} for {want[:3]}"
    return None
