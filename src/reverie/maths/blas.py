"""SciPy's BLAS, without the rest of `scipy.linalg`, which takes a quarter of a second to import."""

import ctypes
import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

import scipy

_NAME = "scipy.linalg.cython_blas"


def _load() -> ModuleType:
    if _NAME in sys.modules:
        return sys.modules[_NAME]
    spec = PathFinder.find_spec(_NAME, [str(Path(scipy.__file__).with_name("linalg"))])
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules.pop(_NAME, None)  # so that a later import also loads its package, and is bound to it
    return module


_BLAS = _load()  # now, so that a run's thread limit reaches it


def address_of(name: str) -> int:
    """That of a function such as `sgemm`, which Cython exports in a capsule."""
    capsule = _BLAS.__pyx_capi__[name]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return int(pointer_of(capsule, name_of(capsule)))
