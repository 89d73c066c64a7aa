"""The model options that fit, check and report share."""

from argparse import ArgumentParser, Namespace
from typing import Any

import numpy as np

import hatmatrix as hm
from hatmatrix.cli.covariance import add_covariance_options, parse_covariance
from hatmatrix.cli.options import add_data_options, get_data_keywords, open_data
from hatmatrix.errors import DataError, OptionError, quote
from hatmatrix.formula.responses import has_several_responses
from hatmatrix.smoothers.registry import SMOOTHERS, parse_smoother


def add_model_options(command: ArgumentParser) -> None:
    add_data_options(command)
    add = command.add_mutually_exclusive_group().add_argument
    names = ", ".join(SMOOTHERS).lower()
    add("--smoother", metavar="NAME", help=f'{names}; or with settings, "knn(k=5)"')
    add("--ar1", metavar="COLUMN", help="fit by GLS, with AR(1) errors along this time index")
    add("--noise", metavar="FILE", help="fit by GLS, with the error covariance in this .npy file")
    command.add_argument("--rho", type=float, help="the AR(1) correlation (default: estimated)")
    add_covariance_options(command)


def fit_from_options(options: Namespace) -> hm.Fit:
    keywords = get_data_keywords(options)
    if "by" in options:
        keywords["by"] = options.by
    elif has_several_responses(options.formula):
        raise OptionError(f"{options.command} takes one response. Run it for each one in cbind().")
    if (cov := parse_covariance(options)) is not None:
        keywords["cov"] = cov
    if (noise := _parse_noise(options)) is not None:
        return hm.gls(options.formula, open_data(options), noise, **keywords)
    if options.smoother is None:
        return hm.ols(options.formula, open_data(options), **keywords)
    smoother = parse_smoother(options.smoother)
    if "cov" in keywords and smoother.name != "Linear":
        raise OptionError(
            "the standard error options (--cov, --cluster and so on) apply to least squares, not "
            f"to --smoother {smoother.name}. Omit them, or omit --smoother."
        )
    return hm.smooth(options.formula, open_data(options), smoother, **keywords)


def _parse_noise(options: Namespace) -> Any:
    if options.ar1 is not None:
        return hm.AR1(options.ar1, options.rho)
    if options.rho is not None:
        raise OptionError("--rho applies to AR(1) errors. Add --ar1 COLUMN, or omit it.")
    if options.noise is None:
        return None
    try:
        return np.lib.format.open_memmap(options.noise, "r")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is not a numeric .npy file"
        raise DataError(
            f"cannot read --noise {quote(options.noise, 200)}: {reason}. Pass a matrix that "
            "numpy.save wrote."
        ) from None
