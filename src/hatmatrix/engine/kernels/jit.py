"""How kernels are compiled: on first use, with a disk cache and a notice to the user."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import numba
import numba.extending
import xxhash
from numba.core import event

# Sums may be reordered and fused, so that they vectorize. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "fastmath": {"reassoc", "contract"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that Python calls."""
    # Numba invalidates its cache only when the kernel's own file changes, but it names the cache
    # files by qualified name. So the name carries a digest of everything else that is compiled in.
    function.__qualname__ += "_" + _hash_dependencies(sys.modules[function.__module__])
    try:
        return numba.njit(cache=True, **_OPTIONS | options)(function)
    except RuntimeError:
        # No cache directory is writable, so each process compiles for itself.
        return numba.njit(**_OPTIONS | options)(function)


@cache
def _hash_dependencies(module: ModuleType) -> str:
    """Hash a module's source and constants, and recursively those of the code that it imports."""
    digest, modules = xxhash.xxh3_64(), [module]
    packages = {"hatmatrix", module.__name__.partition(".")[0]}
    for current in modules:
        digest.update(current.__spec__.loader.get_data(current.__file__))  # type: ignore[union-attr]
        for name, value in list(vars(current).items()):
            if name.isupper() and isinstance(value, int | float | tuple):
                digest.update(repr(value).encode())
            elif not name.startswith("__") and (inspect.ismodule(value) or callable(value)):
                source = inspect.getmodule(value)
                if source and source not in modules and source.__name__.split(".")[0] in packages:
                    modules.append(source)
    return digest.hexdigest()


def exact_kernel(function: Callable[..., Any]) -> Any:
    """Compile a kernel with strict IEEE arithmetic."""
    return kernel(function, fastmath=False)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call. It is cached as part of them."""
    return numba.njit(**{**_OPTIONS, "no_cpython_wrapper": True})(function)


def intrinsic(definition: Callable[..., Any]) -> Any:
    """Define an operation for kernels by its LLVM instructions."""
    return numba.extending.intrinsic(definition)


class _CompileNotice(event.Listener):
    is_printed = False

    def on_start(self, compile_event: event.Event) -> None:
        compiled = compile_event.data["dispatcher"]
        if not self.is_printed and compiled.__module__.startswith("hatmatrix."):
            self.is_printed = True
            suffix = (
                ". Later runs load them from a cache; other features compile their own."
                if compiled.stats.cache_path
                else " on every run, until NUMBA_CACHE_DIR names a writable directory."
            )
            print(
                f"hatmatrix: compiling kernels that this job needs. It takes a few seconds{suffix}",
                file=sys.stderr,
            )

    def on_end(self, compile_event: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNotice())
