"""Following JSON text as it is written."""

QUOTE = ord('"')
BACKSLASH = ord("\\")
COLON = ord(":")


class JsonScanner:
    """Just enough of a JSON reader to know whether we are in a string, and which keys have gone by.

    All its fields are immutable values, so a shallow copy is independent of the original.
    """

    def __init__(self) -> None:
        self.text = b""
        self.keys: frozenset[bytes] = frozenset()
        self.in_string = False
        self.escaped = False  # the next byte follows a backslash
        self._string_start = 0  # the latest string is text[_string_start:_string_end]
        self._string_end = 0

    @property
    def terminator(self) -> bytes:
        """The text that ends the present string."""
        return bytes([QUOTE])

    def shortcuts(self) -> list[bytes]:
        """Return the texts that a search for a closing should try first, with the best one first."""
        return [self.terminator] if self.in_string and not self.escaped else []

    def feed(self, text: bytes) -> None:
        offset = len(self.text)
        self.text += text
        new_keys = set()
        for position, byte in enumerate(text, offset):
            if byte == QUOTE and not self.escaped:
                self.in_string = not self.in_string
                if self.in_string:
                    self._string_start = position + 1
                self._string_end = position
            elif self.in_string:
                self.escaped = byte == BACKSLASH and not self.escaped
            elif byte == COLON:
                new_keys.add(self.text[self._string_start : self._string_end])
        if not new_keys <= self.keys:
            self.keys = self.keys | new_keys
