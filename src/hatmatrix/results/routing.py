"""Send each new row to the member of its group, and combine the members' frames."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from hatmatrix.data.categorical import MISSING, UNSEEN, Categorical
from hatmatrix.data.in_memory import InMemorySource
from hatmatrix.data.opening import open_source
from hatmatrix.data.output_frames import make_table
from hatmatrix.data.polars_runtime import check_polars_threads
from hatmatrix.data.source import Source
from hatmatrix.data.subset import RowSelection, SubsetSource
from hatmatrix.engine.primitives.group_sort import sort_by_code
from hatmatrix.errors import DataError, format_count, quote, warn
from hatmatrix.prediction.coercion import get_input_levels, list_required_columns
from hatmatrix.prediction.new_rows import collect_unseen_levels
from hatmatrix.results.collection import FitCollection
from hatmatrix.results.fit import Fit


def get_first_member(collection: FitCollection) -> Fit:
    return next(iter(collection.values()))


def describe_new_columns(collection: FitCollection) -> tuple[list[str], dict[str, Any]]:
    """Return the columns that new rows need, and the levels that their text is matched to."""
    designs = get_first_member(collection).operator.design, collection._groups.design
    required = [name for design in designs for name in list_required_columns(design)]
    return required, {**get_input_levels(designs[0]), **get_input_levels(designs[1])}


def route_rows(collection: FitCollection, method: str, new: Any, options: Mapping[str, Any]) -> Any:
    """Call `method` of each member on the rows of its group, and restore the order of `new`."""
    check_polars_threads()
    source = open_source(new, *describe_new_columns(collection))
    keys, batches = collection._groups, collection._batches
    source.require_columns(keys.roles)
    new_keys, key_codes = keys.read_keys(source)
    groups = keys.find_groups(new_keys)[key_codes]
    order, bounds = sort_by_code(groups, len(keys))
    selection = RowSelection(source, order)
    # The row of the stacked frames for each new row and response, or -1.
    indices, frames, height = np.full((source.size, len(batches)), -1), [], 0
    with collect_unseen_levels():
        for group in np.flatnonzero(np.diff(bounds)).tolist():
            start, stop = bounds[group : group + 2].tolist()
            for k, batch in enumerate(batches.values()):
                if group not in batch.failures:
                    subset = SubsetSource(selection, start, stop)
                    subset.pandas_index = None
                    frames.append(
                        _to_polars(getattr(batch.build_fit(group), method)(subset, **options))
                    )
                    indices[order[start:stop], k] = np.arange(height, height + stop - start)
                    height += stop - start
    stacked = _stack_frames(frames or [_make_empty_frame(collection, method, source, options)])
    is_absent = indices.ravel() < 0
    table = stacked.select(pl.all().gather(pl.Series(indices.ravel()).replace(-1, None)))
    rows = np.arange(source.size).repeat(len(batches))
    if is_absent.any():
        reasons = np.select([groups == MISSING, groups == UNSEEN], [0, 1], 2)[rows]
        flags = pl.Series(["missing", "unseen group", "failed group"])[reasons]
        table = table.with_columns(flag=flags.zip_with(pl.Series(is_absent), table["flag"]))
        if count := int(np.count_nonzero(groups == UNSEEN)):
            warn(
                f"no prediction for {format_count(count, 'row')} in groups that the fit never saw."
            )
    leading: dict[str, Any] = {}
    if collection.responses:
        responses = np.tile(np.arange(len(batches)), source.size)
        leading = {"row": rows, "response": Categorical(responses, collection.responses)}
    if method == "forecast":
        leading = new_keys.make_columns(key_codes[rows], False) | leading
    index = source.pandas_index
    return _finish_frame(leading, table, index is not None, None if index is None else index[rows])


def _make_empty_frame(
    collection: FitCollection, method: str, source: Source, options: Mapping[str, Any]
) -> pl.DataFrame:
    """Return a frame with the columns of the result, for new rows of which none has a member."""
    empty = InMemorySource.from_source(source, 0 if not source.size else 1)
    with collect_unseen_levels() as unseen:
        frame = _to_polars(getattr(get_first_member(collection), method)(empty, **options))
        unseen.clear()
    return frame.clear(1)


def stack_forecasts(collection: FitCollection, options: Mapping[str, Any]) -> Any:
    """Return each member's forecast, under its key. A member that cannot forecast is reported."""
    check_polars_threads()
    frames, members, errors = [], [], Counter[str]()
    for group, response in collection._iter_members():
        try:
            frames.append(
                _to_polars(collection._batches[response].build_fit(group).forecast(**options))
            )
            members.append((group, list(collection._batches).index(response)))
        except DataError as error:
            errors[str(error)] += 1
            failed_key, last_error = collection._make_key(group, response), error
    if errors and not frames:
        raise last_error
    if errors:
        count = format_count(errors.total(), "member")
        warn(f"no forecast for {count}, such as {quote(failed_key)}: {last_error}")
    groups, responses = np.repeat(members, [frame.height for frame in frames], axis=0).T
    leading = collection._groups.make_columns(groups, False)
    if collection.responses:
        leading["response"] = Categorical(responses, collection.responses)
    return _finish_frame(leading, _stack_frames(frames), collection._uses_pandas)


def _to_polars(frame: Any) -> pl.DataFrame:
    return frame if isinstance(frame, pl.DataFrame) else pl.from_pandas(frame)


def _stack_frames(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    stacked = pl.concat(frames, how="vertical_relaxed", rechunk=True)
    return stacked.with_columns(pl.col("flag").cast(pl.String))


def _finish_frame(
    leading: Mapping[str, Any], table: pl.DataFrame, pandas: bool, index: Any = None
) -> Any:
    if leading := {name: values for name, values in leading.items() if name not in table.columns}:
        table = make_table(leading, False).hstack(table)
    if not pandas:
        return table
    frame = table.to_pandas()
    return frame if index is None else frame.set_axis(index)
