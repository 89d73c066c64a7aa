"""Every smoother, by name. Each module is imported on first use."""

import ast
from collections.abc import Callable

from hatmatrix.errors import OptionError, quote, suggest_name
from hatmatrix.model.operator import Operator
from hatmatrix.model.smoother import Smoother
lazy from hatmatrix.smoothers.constant import Constant
lazy from hatmatrix.smoothers.learned.boosting import Boosting
lazy from hatmatrix.smoothers.learned.forest import Forest
lazy from hatmatrix.smoothers.learned.network import Network
lazy from hatmatrix.smoothers.learned.tree import Tree
lazy from hatmatrix.smoothers.least_squares import Linear
lazy from hatmatrix.smoothers.local.kernel import Kernel
lazy from hatmatrix.smoothers.local.kernel_ridge import KernelRidge
lazy from hatmatrix.smoothers.local.knn import KNN
lazy from hatmatrix.smoothers.penalized.ridge import Ridge
lazy from hatmatrix.smoothers.penalized.spline import Spline

# Streaming smoothers come first, because `compare` breaks a tie by this order.
SMOOTHERS: dict[str, Callable[[], type[Smoother]]] = {
    "Constant": lambda: Constant,
    "Linear": lambda: Linear,
    "Ridge": lambda: Ridge,
    "Spline": lambda: Spline,
    "Boosting": lambda: Boosting,
    "Forest": lambda: Forest,
    "Kernel": lambda: Kernel,
    "KernelRidge": lambda: KernelRidge,
    "KNN": lambda: KNN,
    "Network": lambda: Network,
    "Tree": lambda: Tree,
}


def list_smoothers() -> list[type[Smoother]]:
    return [load() for load in SMOOTHERS.values()]


def as_smoother(smoother: object) -> Smoother:
    """Return a smoother as it is, or the defaults of a class or a name in any case or spacing."""
    if isinstance(smoother, Smoother):
        return smoother
    if isinstance(smoother, type) and issubclass(smoother, Smoother):
        return smoother()
    if not isinstance(smoother, str):
        raise OptionError(
            f"smoother has type {type(smoother).__name__}. Pass one such as hm.Spline(), or one "
            f"of the names {', '.join(SMOOTHERS)}."
        )
    for name, load in SMOOTHERS.items():
        if _normalize_name(name) == _normalize_name(smoother):
            return load()()
    if "," in smoother:
        raise OptionError(
            f"{quote(smoother)} names several smoothers. Pass a list, or repeat --smoother."
        )
    raise OptionError(
        f"there is no smoother {quote(smoother)}. {suggest_name(smoother, SMOOTHERS)}"
    )


def parse_smoother(text: str) -> Smoother:
    """Parse a command-line smoother, "spline" or "knn(k=5)", without evaluating any code."""
    name, parenthesis, arguments = text.partition("(")
    smoother = as_smoother(name)
    if not parenthesis:
        return smoother
    try:
        call = ast.parse(f"f({arguments}", mode="eval").body if len(arguments) < 10_000 else None
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
            raise ValueError
        settings = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except SyntaxError, ValueError, TypeError, RecursionError, MemoryError:
        raise OptionError(
            f"the smoother {quote(text)} cannot be parsed. Pass each setting by name, as in "
            "'knn(k=5)'."
        ) from None
    return smoother.with_settings(settings)


def get_operator_class(kind: str) -> type[Operator]:
    """Return the operator that a model file names. Only registered modules are ever imported."""
    for name in sorted(SMOOTHERS, key=lambda name: _normalize_name(name) != _normalize_name(kind)):
        if kind not in Operator.classes_by_kind:
            SMOOTHERS[name]()
    if kind not in Operator.classes_by_kind:
        raise ValueError("its smoother is unknown")
    return Operator.classes_by_kind[kind]


def _normalize_name(name: str) -> str:
    return name.casefold().replace("_", "").replace("-", "").replace(" ", "")
