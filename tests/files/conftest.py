import pytest
from opened import open_table, read_columns

from hatmatrix.data.readers import byte_source, text_reader
from hatmatrix.engine import dispatch


@pytest.fixture
def save(tmp_path):
    """Write text or bytes to a file, and return its path."""

    def save(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture(params=["whole", "partitioned"])
def route(request):
    return request.param


@pytest.fixture
def read(route, save, monkeypatch):
    """Read the columns named in `roles`, such as "y:number g", and return them with the notes."""
    if route == "partitioned":
        monkeypatch.setattr(byte_source, "MAX_UNSPLIT_TEXT_BYTES", 0)
        monkeypatch.setattr(dispatch, "KERNEL_MIN_CELLS", 0)

    def read(data, roles, **options):
        path = save(data) if isinstance(data, str | bytes) else data
        if route == "partitioned":
            monkeypatch.setattr(text_reader, "PARTITION_BYTES", path.stat().st_size // 4 + 1)
        roles = dict((f"{word}:any".split(":"))[:2] for word in roles.split())
        source = open_table(path, list(roles), **options)
        return read_columns(source, roles), source.notes

    return read


@pytest.fixture
def column(read):
    """Read cells as a column beside another, and return its values with the notes."""

    def column(cells, role="any", separator=",", **options):
        lines = [f'{i % 2}{separator}"{cell}"\n' for i, cell in enumerate(cells)]
        columns, notes = read(f"i{separator}v\n" + "".join(lines), f"v:{role}", **options)
        return columns["v"], notes

    return column
