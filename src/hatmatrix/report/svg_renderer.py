"""Render the report's panels, optionally in a child process that runs this module."""

import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from hatmatrix.display.panels import Panel
lazy from hatmatrix.display.plots import render_svg


class SvgRenderer:
    """Renders in this process when the images are collected."""

    def submit_panels(self, panels: Sequence[Panel]) -> None:
        self._panels = panels

    def collect_images(self) -> list[bytes]:
        return [render_svg(panel) for panel in self._panels]


class ChildSvgRenderer(SvgRenderer):
    """Imports Matplotlib and draws in parallel with the caller, which a thread could not.

    If the child fails, the panels are rendered in this process, which reports any error.
    """

    def __enter__(self) -> Self:
        # -P keeps the working directory, which holds the user's files, off the module path.
        command = [sys.executable, "-P", "-m", __name__]
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError), self._child:
            self._child.kill()

    def submit_panels(self, panels: Sequence[Panel]) -> None:
        super().submit_panels(panels)
        assert self._child.stdin is not None
        with suppress(OSError):
            pickle.dump(panels, self._child.stdin)
            self._child.stdin.flush()

    def collect_images(self) -> list[bytes]:
        assert self._child.stdout is not None
        try:
            return pickle.load(self._child.stdout)
        except EOFError, pickle.UnpicklingError:
            return super().collect_images()


if __name__ == "__main__":
    render = render_svg  # This resolves the lazy import before the panels arrive.
    pickle.dump([render(panel) for panel in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)
    sys.stdout.flush()
