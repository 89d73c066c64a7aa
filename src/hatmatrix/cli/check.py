"""hatmatrix check"""

from argparse import ArgumentParser, Namespace

from hatmatrix.cli.model import add_model_options, fit_from_options
from hatmatrix.cli.options import add_json_option, add_reader_options
from hatmatrix.cli.output import print_json
from hatmatrix.display.formatting import to_row_dicts

SUMMARY = "test the model for misspecification, and suggest a better formula"
EXAMPLE = 'wages.csv "log(wage) ~ education + experience"'


def add_options(command: ArgumentParser) -> None:
    add_model_options(command)
    add_json_option(command)
    add_reader_options(command)


def run(options: Namespace) -> None:
    check = fit_from_options(options).check()
    if not options.json:
        print(check)
        return
    suggestion = check.suggestion
    print_json(
        {
            "verdict": check.verdict,
            "p": check.p,
            "faults": check.faults,
            "notes": check.notes,
            "terms": to_row_dicts(check.columns()),
            "suggestion": suggestion
            and {
                "formula": suggestion.formula,
                "cv_rmse": suggestion.cv_rmse,
                "before": suggestion.before,
            },
            "assumptions": {
                name: {"holds": result.holds, "detail": result.detail, "p": result.p}
                for name, result in check.assumptions.items()
            },
            "trust": {
                name: {"trusted": trust.trusted, "reason": trust.reason}
                for name, trust in check.trust.items()
            },
        }
    )
