"""A collection, to and from a model file or a pickle."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from hatmatrix.errors import HatmatrixError, HatmatrixWarning, ModelFileError, quote, warn
from hatmatrix.records import FORMAT_VERSION, Record, to_json_compatible
from hatmatrix.results import loading
from hatmatrix.results.collection import FitCollection
from hatmatrix.results.fit import Fit
from hatmatrix.results.fit_batch import FitBatch
from hatmatrix.results.group_keys import GroupKeys
from hatmatrix.serialization import fit_record, model_file
from hatmatrix.serialization.migrations import migrate_model


def save(
    collection: FitCollection,
    path: str | os.PathLike[str],
    include_data: bool,
    allow_identifying: bool,
) -> None:
    provenance = collection._provenance
    fit_record.validate_save_options(path, provenance, include_data, allow_identifying)

    def make_record(fit: Fit) -> dict[str, Any]:
        more = fit._get_extra_records() | fit._get_forecast_record(include_data)
        parts = fit.predictor, fit.statistics, more
        return fit_record.to_checked_record(*parts, include_data, allow_identifying)

    # Each member would warn of its own rare levels.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", HatmatrixWarning)
        record = _to_record(collection, make_record)
    model_file.write(path, fit_record.strip_directories(record, provenance))
    if caught:
        warn(f"in {len(caught):,} of the members, such as the first: {caught[0].message}")


def reduce_collection(collection: FitCollection) -> Any:
    """Pickle each member as it pickles itself, with its rows if they are few."""

    def make_record(fit: Fit) -> Any:
        operator = fit.operator
        has_rows = operator.needs_rows or (operator.has_rows and fit._pickles_rows)
        return fit.reduce_to_record(has_rows)[1][0]

    record = to_json_compatible(_to_record(collection, make_record))
    return _unpickle_collection, (record, FORMAT_VERSION)


def _unpickle_collection(model: dict[str, Any], version: int) -> FitCollection:
    """Pickles refer to this function by module and name."""
    return from_record(migrate_model(model, version))


def _to_record(collection: FitCollection, make_record: Callable[[Fit], Any]) -> dict[str, Any]:
    members: dict[Any, list[Any]] = {
        r: [None] * len(collection._groups) for r in collection._batches
    }
    for group, response in collection._iter_members():
        try:
            members[response][group] = make_record(collection._batches[response].build_fit(group))
        except ModelFileError as error:
            key = collection._make_key(group, response)
            raise ModelFileError(f"for the member {quote(key)}, {error}") from None
    provenance = collection._provenance
    responses = [
        {
            "response": response,
            "terms": batch.terms,
            "table": batch.table,
            "sizes": batch.sizes,
            "covariances": batch.covariances,
            "failures": {
                str(group): provenance.strip_directories(reason)
                for group, reason in batch.failures.items()
            },
            "members": members[response],
        }
        for response, batch in collection._batches.items()
    ]
    record = {"formula": collection.formula, "notes": collection.notes, "responses": responses}
    return {"collection": {**record, "by": collection._groups.to_record()}}


def from_record(model: Record) -> FitCollection:
    record = model.get_record("collection")
    groups = GroupKeys.from_records(record.get_records("by"))
    batches = {
        part.get_optional("response", str): _read_batch(part, len(groups))
        for part in record.get_records("responses")
    }
    fitted = [batch for batch in batches.values() if batch.sizes.any()]
    record.check(fitted and (None not in batches or len(batches) == 1), "responses")
    first = fitted[0].build_fit(int(fitted[0].sizes.argmax()))
    spec = replace(first.spec, formula=record.get("formula", str), by=list(groups.levels) or None)
    return FitCollection(spec, groups, batches, record.get_tuple("notes", str))


def _read_batch(record: Record, count: int) -> FitBatch:
    terms, members = record.get_tuple("terms", str), record.get("members", list)
    table = record.get_floats("table", (count, 3, len(terms)), finite=False)
    sizes = record.get_floats("sizes", (count,))
    failures = {int(group): text for group, text in record.get_mapping("failures", str).items()}
    record.check(
        len(members) == count and set(failures) == {*np.flatnonzero(sizes <= 0)}, "members"
    )
    build_fit = cache(partial(_read_member, members, record.version))
    covariances = list(record.get_tuple("covariances", str))
    return FitBatch(terms, table, sizes, build_fit, covariances, failures)


def _read_member(members: Sequence[Any], version: int, group: int) -> Fit:
    try:
        with np.errstate(all="ignore"):
            return loading.from_record(migrate_model(members[group], version))
    except (HatmatrixError, ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise model_file.make_corruption_error(f"member {group} of the model file", error) from None
