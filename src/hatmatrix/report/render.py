"""Render the report as one self-contained HTML file."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields
from importlib import resources
from pathlib import Path
from typing import Any

lazy import jinja2

import hatmatrix
from hatmatrix.data.provenance import Provenance
from hatmatrix.diagnostics.check import assumptions
from hatmatrix.display import formatting, summary
from hatmatrix.errors import OptionError, escape_nonprintable, quote, validate_keywords
from hatmatrix.model.smoother import Smoother
from hatmatrix.report.context import build_context
from hatmatrix.report.coverage import LEVEL
from hatmatrix.report.svg_renderer import SvgRenderer
from hatmatrix.results.fit import Fit
from hatmatrix.serialization.atomic import atomic_write, check_output_path
from hatmatrix.serialization.model_file import is_model_file
from hatmatrix.smoothers.registry import as_smoother


@validate_keywords
def report(
    fit: Fit, path: str | os.PathLike[str], *, smoothers: Iterable[Smoother | str] | None = None
) -> None:
    """Write an HTML report on `fit`, in plain language.

    Its plots show the values of single rows, in the columns that the model uses and no others.

    Parameters
    ----------
    smoothers : sequence, optional
        Those to compare with the fit's own, as for `compare`. By default, `Constant`, `Linear`,
        `Ridge`, `Spline` and `Boosting`.
    """
    if not isinstance(fit, Fit):
        advice = "one member, as in fits[key]" if isinstance(fit, Mapping) else "the fit first"
        raise OptionError(
            f"a report is made from a fit, not a {type(fit).__name__}. Pass {advice}, and then the "
            "path."
        )
    write_report(fit, path, smoothers, None, SvgRenderer())


def write_report(
    fit: Fit,
    path: str | os.PathLike[str],
    smoothers: Any,
    command: str | None,
    renderer: SvgRenderer,
) -> None:
    provenance = fit.operator.training.source.provenance
    if is_model_file(check_output_path(path, provenance.paths)):
        raise OptionError(
            f"{quote(path, 200)} is a model file, and would be lost. Choose another name."
        )
    if smoothers is not None:
        items = smoothers if isinstance(smoothers, Iterable) else [smoothers]
        smoothers = [*map(as_smoother, [smoothers] if isinstance(smoothers, str) else items)]
    # Open the file first, so that an unwritable path fails before the computation.
    with atomic_write(path) as stream:
        if Path(path).suffix.lower() not in ("", ".html", ".htm"):
            raise OptionError(
                f"a report is HTML, so {quote(Path(path).name)} would mislead. End the name with "
                ".html; for a PDF, print the page from a browser."
            )
        command = command or _format_python_call(fit, Path(path).name, smoothers)
        template = _load_template(provenance)
        context = build_context(fit, smoothers, renderer)
        stream.write(template.render(context, command=command).encode())


def _format_python_call(fit: Fit, output_name: str, smoothers: Any) -> str:
    spec = fit.spec
    function, arguments = "ols", [repr(spec.formula), "data"]
    for name, value in {"smooth": spec.smoother, "gls": spec.noise}.items():
        if value is not None:
            function, arguments = name, [*arguments, _format_argument(value)]
    for option in fields(spec):
        value = getattr(spec, option.name)
        if option.name not in ("formula", "smoother", "noise") and value != option.default:
            arguments.append(f"{option.name}={_format_argument(value)}")
    report_arguments = f"fit, {output_name!r}"
    if smoothers is not None:
        report_arguments += f", smoothers=[{', '.join(map(_format_argument, smoothers))}]"
    # Base names only, since a directory can identify the user.
    files = [Path(file).name for file in fit.operator.training.source.paths]
    return (
        "import hatmatrix as hm\n"
        + (f"data = {files[0] if len(files) == 1 else files[:100]!r}\n" if files else "")
        + f"fit = hm.{function}({', '.join(arguments)})\n"
        + f"hm.report({report_arguments})"
    )


def _format_argument(value: Any) -> str:
    """Return Python source for `value`. A covariance matrix becomes the variable `noise`."""
    value = getattr(value, "option", value)
    if isinstance(value, str):
        return repr(value)
    return "noise" if hasattr(value, "__len__") else f"hm.{value!r}"


def _load_template(provenance: Provenance) -> Any:
    def sanitize_value(value: Any) -> Any:
        return (
            escape_nonprintable(provenance.strip_directories(value))
            if type(value) is str
            else value
        )

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=sanitize_value,
    )
    environment.filters.update(
        number=summary.format_number,
        probability=summary.format_probability,
        short=formatting.truncate_end,
        format_list=formatting.format_list,
        share=formatting.format_percent,
        p_value=formatting.format_p_value,
        commas="{:,}".format,
        in_words=assumptions.format_assumption,
        rows=formatting.to_row_dicts,
    )
    files = resources.files("hatmatrix.report")
    environment.globals.update(
        version=hatmatrix.__version__,
        level=LEVEL,
        style=(files / "report.css").read_text("utf-8"),
    )
    return environment.from_string((files / "report.html").read_text("utf-8"))
