"""SciPy's special functions and LAPACK wrappers, for the code that every command runs.

Importing `scipy.special` and `scipy.linalg` takes 0.1 s, nine tenths of it in Python modules that
a least-squares fit does not use. The command loads only their extension modules.
"""

import os
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

lazy import scipy


class _Routines:
    """The attributes of `public_name`, taken from `extension_name` if that is already loaded."""

    def __init__(self, public_name: str, extension_name: str) -> None:
        self.public_name, self.extension_name = public_name, extension_name
        self.extension: ModuleType | None = None

    def __getattr__(self, name: str) -> Any:
        routine = getattr(self.extension, name, None)
        routine = routine or getattr(import_module(self.public_name), name)
        setattr(self, name, routine)
        return routine


special = _Routines("scipy.special", "scipy.special._ufuncs")
lapack = _Routines("scipy.linalg.lapack", "scipy.linalg._flapack")


def load_scipy_extensions() -> None:
    """Import the extension modules without running their packages' ``__init__``.

    Empty packages are briefly in `sys.modules`, so only the command may call this, before it
    starts a thread. If SciPy renames an extension, the public module is imported on first use.
    """
    packages = [name for name in ("scipy.special", "scipy.linalg") if name not in sys.modules]
    try:
        for name in packages:
            sys.modules[name] = package = ModuleType(name)
            package.__path__ = [os.path.join(scipy.__path__[0], name.partition(".")[2])]
        for routines in (special, lapack):
            with suppress(ImportError):
                routines.extension = import_module(routines.extension_name)
        with suppress(ImportError):
            import_module("scipy.linalg.cython_blas")  # Else Numba imports its package.
    finally:
        for name in packages:
            sys.modules.pop(name, None)
