"""Users' text in a plot: wrapped, never parsed as markup, and in fonts that have its characters."""

import re
from functools import cache
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
lazy from anyascii import anyascii

from hatmatrix.display.formatting import truncate_end
from hatmatrix.display.summary import measure_width
from hatmatrix.errors import escape_nonprintable

TEXT_COLOR = "#30353b"
# A dollar sign must not start mathematics, nor a backslash reach TeX.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False, "color": TEXT_COLOR}
# A line may break after a separator, before a bracket or a capital, or between wide characters.
_BREAK = re.compile(r"(?<=[\s_./:,+-])(?=\D)|(?=[(\[])|(?<=[a-z])(?=[A-Z])|(?<=[\u2e80-\u9fff])")
# These are not printable, but are part of the spelling of Persian and Indic words.
_JOINERS = re.compile("([\u200c\u200d])")


def wrap_label(text: str, width: int, max_length: int = 120) -> str:
    """Break `text` into lines of about `width` cells. Only a longer word is split."""
    parts = _JOINERS.split(
        re.sub("[\u00a0\u2000-\u200a\u202f\u3000]", " ", truncate_end(text, max_length))
    )
    text = "".join(part if k % 2 else escape_nonprintable(part) for k, part in enumerate(parts))
    lines = [""]
    for word in _BREAK.split(text):
        for start in range(0, len(word), width + 6):
            segment = word[start : start + width + 6]
            if lines[-1] and measure_width((lines[-1] + segment).rstrip()) > width:
                lines.append("")
            lines[-1] += segment
    return "\n".join(line.strip() for line in lines)


class LabelFormatter:
    """Prepares the labels of one figure. With `uses_viewer_fonts`, no font is looked up."""

    def __init__(self, uses_viewer_fonts: bool = False) -> None:
        self._uses_viewer_fonts = uses_viewer_fonts
        self._fallback_families: dict[str, None] = {}
        self.has_transliteration = False

    def format_label(self, text: str, width: int, max_length: int = 120) -> str:
        """Wrap `text`, and transliterate it if no installed font has one of its characters."""
        if not (self._uses_viewer_fonts or text.isascii()):
            default = font_manager.findfont(font_manager.FontProperties())
            absent = {c for c in text if c.isprintable() and ord(c) not in _read_charmap(default)}
            fonts = len(font_manager.fontManager.ttflist)
            families = [_find_family(character, fonts) for character in sorted(absent)]
            if all(families):
                self._fallback_families |= dict.fromkeys(families)
            else:
                text, self.has_transliteration = anyascii(text) or ascii(text), True
        return wrap_label(text, width, max_length)

    @property
    def families(self) -> list[str]:
        """The user's font families, then those that the labels so far need."""
        return [*matplotlib.rcParams["font.family"], *self._fallback_families]

    @property
    def style(self) -> dict[str, Any]:
        """The keywords of a text that `format_label` has returned."""
        return {**LITERAL_TEXT, "fontfamily": self.families}


@cache
def _find_family(character: str, font_count: int) -> str:
    """Return a family that has `character`, or "". A new `font_count` invalidates the cache."""
    fonts = sorted(
        font_manager.fontManager.ttflist,
        key=lambda f: (f.style != "normal", f.weight != 400, "Sans" not in f.name, f.name),
    )
    # Matplotlib's Last Resort font has a placeholder box for every character.
    usable = (font for font in fonts if "lastresort" not in font.name.lower().replace(" ", ""))
    return next((font.name for font in usable if ord(character) in _read_charmap(font.fname)), "")


@cache
def _read_charmap(path: str) -> frozenset[int]:
    try:
        return frozenset(FT2Font(path).get_charmap())
    except OSError, RuntimeError:  # The font was removed after Matplotlib listed it.
        return frozenset()
