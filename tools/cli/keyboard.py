"""Reading what a person types or pastes into a terminal."""

import importlib
import importlib.util
import select
import sys
from typing import Any

PASTE_SECONDS = 0.02
"""Input that follows a line this quickly was not typed, so it belongs to the same paste."""
_LOCAL_MODES = 3  # their index in the settings of `termios`


class Keyboard:
    """Where Python has readline, that edits the line and keeps a history. Windows' console does both by itself."""

    def __init__(self) -> None:
        self._readline: Any = None
        if sys.stdout.isatty() and importlib.util.find_spec("readline"):
            self._readline = importlib.import_module("readline")
            if "libedit" not in self._readline.__doc__:
                # A terminal then marks a paste, so that it can be edited as a whole before it is sent.
                self._readline.parse_and_bind("set enable-bracketed-paste on")
                self._readline.parse_and_bind("tab: self-insert")

    def read_line(self, prompt: str) -> str | None:
        """Return the next line, or None at the end of the input. A paste that the terminal marks counts as one line."""
        try:
            if sys.stdout.isatty():
                return input(prompt)
            print(prompt, end="", file=sys.stderr, flush=True)  # stdout is only for the answers
            return input()
        except EOFError:
            print(file=sys.stderr)
            return None

    def is_pasting(self) -> bool:
        """Whether more input has come right behind the last line, which is the only sign of an unmarked paste."""
        if sys.platform == "win32":
            import msvcrt

            return msvcrt.kbhit()
        import termios

        # Between two reads a terminal holds back a line that has no end yet, as a paste's last line may not.
        settings = termios.tcgetattr(sys.stdin)
        unbuffered = list(settings)
        if self._readline:
            unbuffered[_LOCAL_MODES] &= ~termios.ICANON
        termios.tcsetattr(sys.stdin, termios.TCSANOW, unbuffered)
        try:
            waiting, _, _ = select.select([sys.stdin], [], [], PASTE_SECONDS)
        finally:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, settings)
        return bool(waiting)
