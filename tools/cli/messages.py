"""The library's errors, warnings and log records, as a command shows them: one line each, in terms of flags."""

import logging
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...engine.spelling import using_flags


def flags_by_argument(parser: ArgumentParser, args: Namespace) -> dict[str, str]:
    """Return a command's long flags, each under the name of the Python argument that it sets."""
    flags = {
        action.dest: next(flag for flag in action.option_strings if flag.startswith("--"))
        for action in parser._actions
        if action.option_strings
    }
    if "model" in flags and not args.base_model:
        flags["base_model"] = flags["model"]  # --model takes any backbone
    return flags


class _Printer(logging.Handler):
    """Prints the library's records. Those below a warning name the slow steps of a first start."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._shown_warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        self._show(label, self.format(record))

    def show_warning(self, warning: Warning | str, *place: Any) -> None:
        """This takes the place of `warnings.showwarning`. Each text is shown once."""
        if str(warning) not in self._shown_warnings:
            self._shown_warnings.add(str(warning))
            self._show("warning: ", str(warning))

    def _show(self, label: str, message: str) -> None:
        print(f"diffusion-lfm: {label}{message}", file=sys.stderr, flush=True)


@contextmanager
def showing_messages(flags: dict[str, str]) -> Iterator[None]:
    """Within this, messages name `flags`, and warnings and the records of the `diffusion_lfm` logger go to stderr."""
    printer = _Printer()
    logger = logging.getLogger("diffusion_lfm")
    level_before = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(printer)
    try:
        with using_flags(flags), warnings.catch_warnings():
            warnings.showwarning = printer.show_warning  # type: ignore[assignment]
            # The commands give this warning themselves, for every answer.
            warnings.filterwarnings("ignore", "The token budget ended", UserWarning)
            yield
    finally:
        logger.removeHandler(printer)
        logger.setLevel(level_before)
