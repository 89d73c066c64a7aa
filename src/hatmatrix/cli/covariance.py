"""The options that select a covariance estimator."""

from argparse import ArgumentParser, Namespace
from typing import Any

import hatmatrix as hm
from hatmatrix.errors import OptionError, validate_choice
from hatmatrix.inference.covariance.registry import NAMED_ESTIMATORS

_OPTIONS = ("cov", "cluster", "lags", "bootstrap", "draws", "seed", "intervals")
_CLUSTER_KINDS = ("CR2", "CR1", "CR3")
_NAMES = [*NAMED_ESTIMATORS, *_CLUSTER_KINDS, "cluster", "HAC", "bootstrap"]


def add_covariance_options(command: ArgumentParser) -> None:
    add = command.add_argument_group("standard errors").add_argument
    add(
        "--cov",
        help="HC3, HC2, HC1, HC0, classical; HAC with --time; CR2, CR1 or CR3 with --cluster. "
        "Default: clustered by --panel if it has 10 or more units, else HAC with --time, else HC3",
    )
    add("--cluster", metavar="COLUMN", action="append", help="cluster by it; once or twice")
    add("--lags", type=int, metavar="N", help="with --time: Newey-West with N lags")
    add("--bootstrap", metavar="KIND", help="pairs, wild or residual")
    add("--draws", type=int, metavar="N", help="of the bootstrap (default 999)")
    add("--seed", type=int, metavar="N", help="of the bootstrap (default 0)")
    add("--intervals", metavar="KIND", help="of the bootstrap: t, percentile or studentized")


def parse_covariance(options: Namespace) -> Any:
    """Return the `cov` argument that the options select, or None if none was passed."""
    unused = {key: value for key in _OPTIONS if (value := getattr(options, key)) is not None}
    name = validate_choice("covariance", unused.pop("cov"), _NAMES) if "cov" in unused else None
    cov: Any = name
    compatible_names = list(NAMED_ESTIMATORS)
    if "bootstrap" in unused or name == "bootstrap":
        if len(columns := unused.pop("cluster", [None])) > 1:
            raise OptionError("the bootstrap takes one --cluster. Remove the other.")
        settings = {key: unused.pop(key) for key in ("draws", "seed", "intervals") if key in unused}
        cov = hm.Bootstrap(unused.pop("bootstrap", "pairs"), cluster=columns[0], **settings)
        compatible_names = ["bootstrap"]
    elif "cluster" in unused or (options.panel and name in ("cluster", *_CLUSTER_KINDS)):
        cov = hm.Cluster(
            *unused.pop("cluster", [options.panel]), kind=name if name in _CLUSTER_KINDS else None
        )
        compatible_names = ["cluster", *_CLUSTER_KINDS]
    elif options.time is not None and (name == "HAC" or "lags" in unused):
        cov, compatible_names = hm.HAC(options.time, unused.pop("lags", None)), ["HAC"]
    elif name is not None and name not in compatible_names:
        required = "--time" if name == "HAC" else "--cluster"
        raise OptionError(f"--cov {name} needs {required} COLUMN.")
    if name is not None and name not in compatible_names:
        unused = {"cov": name}
    if unused:
        raise OptionError(
            f"--{next(iter(unused))} does not go with the other options. Choose one of --cov, "
            "--cluster [--cov CR1], --time [--lags], or --bootstrap [--cluster --draws --seed "
            "--intervals]."
        )
    return cov
