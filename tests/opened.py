"""Open files as a source, and read its typed columns as lists."""

from hatmatrix.data.file_source import FileSource
from hatmatrix.data.partitioned import ThreadExecutor
from hatmatrix.data.readers import File
from hatmatrix.data.readers.listing import list_files
from hatmatrix.data.readers.schema import iter_typed_batches


def open_table(path, required, **options):
    infos, notes = list_files([File(path, **options)], required)
    return FileSource(infos, ThreadExecutor(), {}, notes, can_hold=False)


def read_columns(source, roles):
    """Return a list for each column, with None for a missing value."""
    source.require_columns(roles)
    schemas = {name: source.schemas[name] for name in roles}
    batches = [batch for part in source.partitions for batch in iter_typed_batches(schemas, part)]
    return {name: [v if v == v else None for b in batches for v in b[name]] for name in roles}
