"""Select the `Source` for a `data` argument."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import pyarrow as pa

from hatmatrix.data.frames import ArrowSource, MappingSource, PandasSource, PolarsSource
from hatmatrix.data.polars_runtime import check_polars_threads
from hatmatrix.data.provenance import Provenance
from hatmatrix.data.readers import File
from hatmatrix.data.readers.listing import list_files
from hatmatrix.data.source import Source
from hatmatrix.errors import DataError, OptionError
lazy from hatmatrix.data.dask_executor import DaskExecutor
lazy from hatmatrix.data.dask_frame import DaskSource
lazy from hatmatrix.data.file_source import FileSource
lazy from hatmatrix.data.lazy_frame import LazySource
lazy from hatmatrix.data.partitioned import ThreadExecutor


@dataclass(frozen=True)
class _DistributedData:
    data: Any
    client: Any


def attach_client(data: Any, client: Any) -> Any:
    """Return data that will be read on the workers of a Dask client, if there is one."""
    return data if client is None else _DistributedData(data, client)


def open_source(
    data: Any, required: Sequence[str], levels: Mapping[str, Sequence[str]] = {}
) -> Source:
    """Return the source of `data`. `required` and `levels` guide the reading of files."""
    kind = type(data).__name__
    if isinstance(data, Source):
        return data
    if _is_instance(data, "polars", "DataFrame"):
        return PolarsSource(data)
    if _is_instance(data, "pandas", "DataFrame"):
        return PandasSource(data)
    if _is_instance(data, "polars", "LazyFrame"):
        check_polars_threads()
        return LazySource(data)
    if _is_instance(data, "pyarrow", "Table") or _is_instance(data, "pyarrow", "RecordBatch"):
        return ArrowSource(data)
    if isinstance(data, Mapping):
        return MappingSource(data)
    if _is_instance(data, "pandas", "Series") and all(isinstance(key, str) for key in data.index):
        return PandasSource(data.to_frame().T.infer_objects())
    if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
        names = {name: None for row in data for name in row}
        return MappingSource({name: [row.get(name) for row in data] for name in names})
    if isinstance(data, np.ndarray) and data.dtype.names:
        return MappingSource({name: data[name] for name in data.dtype.names})
    if isinstance(data, _DistributedData):
        return _open_distributed(data.data, data.client, required, levels)
    if _is_instance(data, "dask.dataframe", "DataFrame"):
        return _open_distributed(data, None, required, levels)
    if files := parse_file_arguments(data):
        return open_files(files, required, levels)
    if hasattr(data, "__arrow_c_stream__") and not kind.endswith(("Series", "Array")):
        return ArrowSource(pa.table(data))
    raise DataError(
        f"the data are of type {kind}. Pass a path or a list of paths, a pandas, Polars, Arrow or "
        "Dask frame, or a mapping from column names to arrays, such as {'X': X, 'y': y}."
    )


def parse_file_arguments(data: Any) -> list[File]:
    """Return the files and directories in `data`, or none if it holds anything else."""
    items = data if isinstance(data, list | tuple) else [data]
    if not items:
        raise DataError("the list of files or records is empty. Pass at least one.")
    if not all(isinstance(item, str | os.PathLike | File) for item in items):
        return []
    return [item if isinstance(item, File) else File(item) for item in items]


def open_files(
    files: Sequence[File], required: Sequence[str], levels: Mapping[str, Any], client: Any = None
) -> Source:
    check_polars_threads()
    infos, notes = list_files(files, required)
    source = FileSource(
        infos, ThreadExecutor() if client is None else DaskExecutor(client), levels, notes
    )
    source.provenance = Provenance([file.path for file in files], [info.name for info in infos])
    return source


def _open_distributed(
    data: Any, client: Any, required: Sequence[str], levels: Mapping[str, Any]
) -> Source:
    if client is not None and not _is_instance(client, "distributed", "Client"):
        raise OptionError(
            f"client is of type {type(client).__name__}. Pass a dask.distributed.Client."
        )
    if _is_instance(data, "dask.dataframe", "DataFrame"):
        return DaskSource(data, client)
    files = parse_file_arguments(data)
    if not files or any(file.path == "-" for file in files):
        raise OptionError(
            "client (--scheduler) is for a Dask frame, or for files that the workers can read. "
            "Omit it for in-memory data and standard input."
        )
    return open_files(files, required, levels, client)


def _is_instance(data: Any, library: str, kind: str) -> bool:
    """A library that is not imported, or is still being imported, did not make the data."""
    return isinstance(data, getattr(sys.modules.get(library), kind, ()))
