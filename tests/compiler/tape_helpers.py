import numpy as np
import torch

from reverie.compiler.backend import Backend


def function_on(backend, function, warnings=None):
    warn = (lambda message: _fail(message)) if warnings is None else warnings.append
    return Backend(torch.device("cpu"), compiled=backend == "tape", warn=warn).function(function, "It")


def _fail(message):
    raise AssertionError(message)


def assert_agrees(function, *calls, tolerance=2e-5, warnings=None):
    """The first call is traced; the later ones show that nothing of its data stuck."""
    tape, eager = function_on("tape", function, warnings), function_on("eager", function)
    for inputs in calls:
        with torch.random.fork_rng():
            found = tape(inputs)
        expected = eager({name: np.copy(array) for name, array in inputs.items()})
        assert found.keys() == expected.keys()
        for name, wanted in expected.items():
            assert (found[name].shape, found[name].dtype) == (wanted.shape, wanted.dtype), name
            scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=1e-3)
            np.testing.assert_allclose(found[name], wanted, rtol=tolerance, atol=tolerance * scale, err_msg=name)
    assert tape.backend == "tape"
    return tape
