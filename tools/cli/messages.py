"""The library's errors, warnings and log records, as a command shows them: one line each, in terms of flags.

The library speaks of Python's arguments, and only this module knows what they are called on the command line.
"""

import logging
import re
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_QUOTED = r"""'[^'\n]*'|"[^"\n]*\""""
_ARGUMENT = re.compile(
    rf"""
    (?<!\w)(?:{_QUOTED})(?!\w)                   # A quotation is the user's text, and stays.
    | (?<![\w/\\.-])(?P<name>[a-z][a-z_]*)       # A part of a path or of a flag is no argument,
      (?: (?P<equals>=)(?P<value>{_QUOTED}|[\w.+-]*\w)? | (?![\w/\\:-]|\.\w) )
      (?P<aside>\ \(--[^)]*\))?                  # and a message may have named the flag already.
    """,
    re.VERBOSE,
)
_ADVICE = re.compile(r"\b(give|pass|use|raise|lower) $", re.IGNORECASE)
# After these words, a message quotes what a file stores: "The drafter has block_size=1".
_BEFORE_A_STORED_SETTING = re.compile(r" (has |holds a run with [\w' ]*)$")
_CONTEXT = 40  # characters before a name, which is enough for any of these words


class FlagNames:
    """Rewrites the Python arguments in a message as the flags of one command."""

    def __init__(self, parser: ArgumentParser, args: Namespace) -> None:
        actions = [action for action in parser._actions if action.option_strings]
        self._flags = {action.dest: _long_flag(action.option_strings) for action in actions}
        self._passed = {action.dest for action in actions if vars(args).get(action.dest) not in (None, action.default)}
        if "model" in self._flags and "base_model" not in self._passed:
            self._flags["base_model"] = self._flags["model"]  # --model takes any backbone

    def rewrite(self, message: str) -> str:
        return _ARGUMENT.sub(self._replacement, message)

    def _replacement(self, match: re.Match[str]) -> str:
        if match["name"] not in self._flags or not self._means_an_argument(match):
            return match[0]
        flag = self._flags[match["name"]]
        value = match["value"]
        if value in (None, "True"):
            return flag
        if value == "False":
            return flag.replace("--", "--no-", 1)
        return " ".join([flag, value.strip("'\"").removeprefix("torch.")])

    def _means_an_argument(self, match: re.Match[str]) -> bool:
        """The same name may be an English word, as "steps" is, or a setting that is stored in a file."""
        start = match.start()
        before = match.string[max(0, start - _CONTEXT) : start]
        if match["equals"]:
            return not _BEFORE_A_STORED_SETTING.search(before)
        if start == 0 or (before.endswith("Leave ") and match.string.startswith(" out", match.end())):
            return True
        return "_" in match["name"] and (match["name"] in self._passed or bool(_ADVICE.search(before)))


def _long_flag(spellings: Any) -> str:
    return next(spelling for spelling in spellings if spelling.startswith("--"))


class _Printer(logging.Handler):
    """Prints the library's records. Those below a warning name the slow steps of a first start."""

    def __init__(self, flag_names: FlagNames) -> None:
        super().__init__(logging.INFO)
        self._flag_names = flag_names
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
        print(f"diffusion-lfm: {label}{self._flag_names.rewrite(message)}", file=sys.stderr, flush=True)


@contextmanager
def showing_messages(flag_names: FlagNames) -> Iterator[None]:
    """Within this, warnings and the records of the `diffusion_lfm` logger go to stderr."""
    printer = _Printer(flag_names)
    logger = logging.getLogger("diffusion_lfm")
    level_before = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(printer)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = printer.show_warning  # type: ignore[assignment]
            # The commands give this warning themselves, for every answer.
            warnings.filterwarnings("ignore", "The token budget ended", UserWarning)
            yield
    finally:
        logger.removeHandler(printer)
        logger.setLevel(level_before)
