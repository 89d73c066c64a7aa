"""The envelope of a model file: JSON with a format name, a version and a checksum."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hatmatrix.errors import HatmatrixError, LimitError, ModelFileError, escape_nonprintable, quote
from hatmatrix.records import FORMAT_VERSION, Record, to_json_compatible
from hatmatrix.serialization.atomic import atomic_write
from hatmatrix.serialization.migrations import migrate_model

FORMAT = "hatmatrix model"
MAX_FILE_BYTES = 2_000_000_000
# A larger file without the format name at its start is probably data, and is not parsed.
_MAX_UNMARKED_BYTES = 20_000_000


def write(path: str | os.PathLike[str], model: Mapping[str, Any]) -> None:
    body = _to_canonical_json(to_json_compatible(model))
    if len(body) > MAX_FILE_BYTES - 1_000:
        raise LimitError(
            f"the model file would take {len(body) / 1e9:.1f} GB, and the limit is "
            f"{MAX_FILE_BYTES / 1e9:g} GB. Save without the data, or fit fewer columns."
        )
    head = json.dumps(
        {"format": FORMAT, "version": FORMAT_VERSION, "sha256": _compute_checksum(body)}
    )
    with atomic_write(path) as stream:
        stream.writelines(text.encode() for text in (head[:-1], ',\n"model": ', body, "}\n"))


def is_model_file(path: Path) -> bool:
    """Return whether `path` exists and starts with the format name."""
    with suppress(OSError), path.open("rb") as stream:
        # An editor may have saved it as UTF-16.
        return FORMAT.encode() in stream.read(400).replace(b"\0", b"")
    return False


def read[T](path: str | os.PathLike[str], build: Callable[[Record], T]) -> T:
    """Check the envelope, and return `build` applied to the migrated model record."""
    name = quote(path, 200)
    content = _parse_file(path, name)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ModelFileError(f"{name} is not a model file. Pass one that save() or --save wrote.")
    version = content.get("version")
    if type(version) is int and version > FORMAT_VERSION:
        raise ModelFileError(
            f"{name} has format version {quote(version)}, which is newer than this hatmatrix reads "
            f"(up to {FORMAT_VERSION}). Upgrade hatmatrix."
        )
    try:
        record = Record(content)
        record.check(type(version) is int and version >= 1, "version")
        if content.get("sha256") != _compute_checksum(_to_canonical_json(content.get("model"))):
            raise ValueError("its content does not match its checksum")
        with np.errstate(all="ignore"):
            return build(migrate_model(content.get("model"), record.get("version", int)))
    except (
        HatmatrixError,
        ValueError,
        TypeError,
        LookupError,
        ArithmeticError,
        RecursionError,
    ) as error:
        raise make_corruption_error(name, error) from None


def _parse_file(path: str | os.PathLike[str], name: str) -> Any:
    try:
        file = Path(path).expanduser()
        if file.exists() and not file.is_file():
            raise ModelFileError(f"{name} is not a regular file. Pass the path of a model file.")
        if (size := file.stat().st_size) > MAX_FILE_BYTES:
            raise LimitError(
                f"{name} is past the limit of {MAX_FILE_BYTES / 1e9:g} GB for a model file. Pass "
                "one that save() or --save wrote."
            )
        has_format_name = is_model_file(file)
        if not has_format_name and size > _MAX_UNMARKED_BYTES:
            return None
        content = file.read_bytes()
    except HatmatrixError:
        raise
    except (OSError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is not a path"
        raise ModelFileError(f"cannot read {name}: {reason}. Check the path.") from None
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        if has_format_name:
            raise make_corruption_error(name, error) from None
        return None


def make_corruption_error(name: str, error: Exception) -> ModelFileError:
    reason = escape_nonprintable(str(error))[:200].rstrip(".")
    return ModelFileError(f"{name} is damaged: {reason}. Restore it from a backup, or fit again.")


def _to_canonical_json(model: Any) -> str:
    return json.dumps(model, separators=(",", ":"), sort_keys=True, allow_nan=False)


def _compute_checksum(body: str) -> str:
    return hashlib.sha256(body.encode()).hexdigest()
