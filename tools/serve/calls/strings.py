"""A schema's rules for a string, as a regex for text in which the string is not written as JSON."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ....engine.structure.lark import repeated
from ....engine.structure.matchers import llguidance
from ....engine.structure.patterns import fullmatch
from ....engine.structure.shapes import Shape

# An atom is a piece of a regex that matches one character.
_ESCAPE = r"\\(?:[pPxuU]\{[^}]*\}|[pP]\w|x\w{2}|u\w{4}|U\w{8}|[^Az])"
_CLASS = r"\[\^?\]?(?:\\.|\[(?:\\.|[^][\\])*\]|[^][\\])*\]"
_PIECE = re.compile(
    rf"(?P<atom>{_ESCAPE}|{_CLASS}|[^(){{|*+?^$\\])|\(\?P?<\w+>|\(\?[a-zA-Z-]*:|\{{[0-9, ]*\}}|\\?.", re.DOTALL
)
_STARTS = ("^", r"\A")
_ENDS = ("$", r"\z")


class Alphabet(NamedTuple):
    """How a string's characters are written. All fields hold regexes."""

    any_character: str
    escapes: Mapping[str, str]  # These characters may be escaped.
    never_bare: str = ""  # The characters in this class must be.


def string_regex(shape: Shape, alphabet: Alphabet) -> str | None:
    """The expression for the text of the shape's strings. It is None if one of its rules can't be written so."""
    patterns = [_search_regex(pattern, alphabet) for pattern in shape.settings("pattern")]
    if None in patterns or shape.settings("format"):
        return None
    terms = [f"/{pattern}/" for pattern in patterns]
    if shape.has_any(("minLength", "maxLength")) or not terms:
        shortest = int(max(shape.settings("minLength"), default=0))
        longest = min(map(int, shape.settings("maxLength")), default=None)
        terms.append(repeated(f"/{alphabet.any_character}/", shortest, longest))
    return f"({' & '.join(terms)})"


def _search_regex(pattern: str, alphabet: Alphabet) -> str | None:
    """A regex for the whole of a text in which the pattern matches. It is None if an anchor stands in a group."""
    any_text = f"(?:{alphabet.any_character})*"
    branches = []
    for pieces in _branches(pattern, alphabet):
        before = pieces.pop(0) if pieces and pieces[0] in _STARTS else None
        after = pieces.pop() if pieces and pieces[-1] in _ENDS else None
        if any(piece in (*_STARTS, *_ENDS) for piece in pieces):
            return None
        branches.append("".join(["" if before else any_text, *pieces, "" if after else any_text]))
    return f"(?:{'|'.join(branches)})"


def _branches(pattern: str, alphabet: Alphabet) -> list[list[str]]:
    """The pieces of each of the pattern's outermost alternatives, with their atoms in the alphabet."""
    branches: list[list[str]] = [[]]
    depth = 0
    for match in _PIECE.finditer(pattern):
        piece = match[0]
        if piece.startswith("("):
            depth += 1
        elif piece == ")":
            depth -= 1
        if piece == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(_spell_atom(piece, alphabet) if match["atom"] else piece)
    return branches


def _spell_atom(atom: str, alphabet: Alphabet) -> str:
    if atom.isalnum():
        return atom
    if atom == ".":
        atom = r"[^\n]"
    elif len(atom) == 1:
        atom = rf"\x{{{ord(atom):x}}}"
    atom = llguidance().regex_to_lark(atom, "dw")  # In a schema, \d and \w match only ASCII.
    escapes = [escape for character, escape in alphabet.escapes.items() if fullmatch(atom, character)]
    if not escapes:
        return atom
    return f"(?:[{atom}--{alphabet.never_bare}]|{'|'.join(escapes)})"
