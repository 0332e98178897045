"""Whether the tape's result for one operation is PyTorch's, up to rounding."""

import numpy as np

from reverie.compiler.tracing.trace import Node, views_in

_OF_THE_RESULT = 1e-3
_OF_THE_INPUTS = 1e-4


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def agrees(found: np.ndarray, expected: np.ndarray, node: Node) -> bool:
    """Whole numbers must be equal. A sum whose terms cancel is judged by the size of those terms."""
    if (found == expected).all():
        return True
    if expected.dtype.kind != "f":
        return False
    is_finite = np.isfinite(expected)
    if (np.isfinite(found) != is_finite).any():
        return False
    with np.errstate(all="ignore"):
        error = _largest(found - expected)
    slack = _OF_THE_RESULT * _largest(expected) + np.finfo(expected.dtype).tiny * 100
    if error <= slack:
        return True
    inputs = [view for view in views_in(node.arguments) if view.dtype.is_floating_point and view not in node.writes]
    *_, second, first = sorted([0.0, 0.0, *(_largest(view.tensor().numpy()) for view in inputs)])
    return error <= slack + _OF_THE_INPUTS * first * max(second, 1)
