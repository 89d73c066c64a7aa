"""Convert text to UTF-8 with no byte-order mark, and with LF or CRLF line endings."""

import codecs
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
lazy from charset_normalizer import from_bytes

from hatmatrix.data.readers import byte_source as limits
from hatmatrix.data.readers.byte_source import ByteSource
from hatmatrix.errors import DataError, quote

_CONTROL_BYTES = bytes([*range(9), *range(14, 26)])
_SAMPLE_BYTES = 1 << 16


def prepare_text(content: ByteSource, encoding: str | None) -> ByteSource:
    """Return text in which each LF byte ends a line. Large text is left to `decode` by slice."""
    if content.size <= limits.MAX_UNSPLIT_TEXT_BYTES or b"\0" in "\n".encode(
        encoding or detect_encoding(content, _SAMPLE_BYTES)
    ):
        content = decode(content, encoding)
    head = content.read(0, _SAMPLE_BYTES)
    if len(head) - len(head.translate(None, _CONTROL_BYTES)) > max(2, len(head) // 20):
        raise _make_binary_error(content.name)
    if b"\r" not in head or b"\r" not in head[:-1].replace(b"\r\n", b""):
        return content
    # Latin-1 maps each byte to itself.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("latin-1")(), True)
    return content.with_blocks(t.encode("latin-1") for t in _iter_text(content, decoder, "latin-1"))


def decode(content: ByteSource, encoding: str | None) -> ByteSource:
    """Return `content` as UTF-8, without a copy if it already is."""
    if content.is_decoded:
        return content
    name = encoding or detect_encoding(content, content.size)
    codec = codecs.lookup(name)
    blocks = _iter_text(content, codec.incrementaldecoder(), encoding or codec.name)
    if codec.name == "utf-8":
        for _ in blocks:  # Validates the bytes.
            pass
    elif encoding or name != "ascii":
        content = content.with_blocks(map(str.encode, blocks))
    has_bom = content.read(0, 3) == codecs.BOM_UTF8
    content = content.with_storage(content.read(3, content.size) if has_bom else content.storage)
    content.is_decoded = True
    return content


def detect_encoding(content: ByteSource, stop: int) -> str:
    """Name the encoding from a sample that starts at the first non-ASCII byte before `stop`."""
    data = np.frombuffer(content.get_buffer(), np.uint8)[:stop]
    if data.max(initial=0) < 128:
        return "ascii"
    start = int(np.argmax(data > 127))
    sample = content.read(start, start + _SAMPLE_BYTES)
    while start + len(sample) < content.size and not sample[-2:].isascii():  # Whole characters.
        sample = sample[:-2]
    # A table is not prose, so these options turn off the scoring of text by its language.
    match = from_bytes(
        sample,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=1,
        threshold=1e9,
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise _make_binary_error(content.name)
    return match.encoding


def _iter_text(content: ByteSource, decoder: Any, encoding: str) -> Iterator[str]:
    offset = 0
    for block in content.iter_blocks(content.size):
        offset += len(block)
        try:
            yield decoder.decode(block, final=offset == content.size)
        except UnicodeDecodeError as error:
            line = content.count_lines_before(offset - len(error.object) + error.start) + 1
            raise DataError(
                f"line {line} of {content.name} is not {quote(encoding)} text. "
                "Pass the file's encoding, as in encoding='cp1252' (--encoding cp1252)."
            ) from None


def _make_binary_error(name: str) -> DataError:
    return DataError(
        f"{name} is binary, or text in an encoding other than UTF-8, UTF-16 and cp1252. Save it "
        "as CSV, or name the encoding, as in encoding='utf-16-le' (--encoding utf-16-le)."
    )
