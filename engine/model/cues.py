"""A cue is what an adapter's head knows about a canvas position beside its state.

It has the two tokens before the position, and a token that the head may copy: the one that followed when the text last
ended in the same way.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .batch import MASK

MATCH_LENGTHS = (1, 2, 3, 4, 6, 10, 16)
"""The lengths of the text's endings that are searched for."""
GUESSED_MATCH = len(MATCH_LENGTHS) + 1
"""This is added to a cue's `match` where the matching text includes guesses for open positions."""


class Cue(NamedTuple):
    """A token that is unknown is MASK."""

    previous: int
    before_previous: int
    copy: int
    match: int  # how many of MATCH_LENGTHS matched


def as_text(ids: Sequence[int]) -> str:
    """Write each token as one character, so that `str.rfind` can search for repeats."""
    return "".join(map(chr, ids))


def next_cue(text: str) -> Cue:
    """Return the cue for the position after `text`."""
    copy = MASK
    match = 0
    for length in MATCH_LENGTHS:
        start = text.rfind(text[-length:], 0, -1)
        if start < 0:
            break
        copy = ord(text[start + length])
        match += 1
    before_previous = ord(text[-2]) if len(text) > 1 else MASK
    return Cue(ord(text[-1]), before_previous, copy, match)


def copy_cues(text: str, limit: int) -> list[Cue]:
    """Return the next position's cue, and those that follow if the copies are taken. A longer match gives more."""
    cues = [next_cue(text)]
    while len(cues) < min(limit, cues[0].match):
        text += chr(cues[-1].copy)
        cues.append(next_cue(text))
    return cues


def canvas_cues(text: str, canvas: Sequence[int]) -> list[Cue]:
    """Return the cue for every position of a canvas after `text`. An open position is guessed to hold its copy."""
    cues = []
    tokens = [MASK, *map(ord, text[-2:])]
    weakest_match = None  # the shortest match that a guess so far rests on
    for token in canvas:
        cue = next_cue(text)
        match = cue.match if weakest_match is None else GUESSED_MATCH + min(weakest_match, cue.match)
        cues.append(Cue(tokens[-1], tokens[-2], cue.copy, match))
        tokens.append(token)
        if token == MASK:
            weakest_match = cue.match if weakest_match is None else min(weakest_match, cue.match)
            text += chr(max(cue.copy, 0))
        else:
            text += chr(token)
    return cues


def next_cues(texts: Tensor) -> Tensor:
    """Do what `next_cue` does without leaving the device, from texts [n, length] to cues [n, 4].

    Each text must start with as many MASKs as the longest of MATCH_LENGTHS.
    """
    longest = MATCH_LENGTHS[-1]
    windows = texts[:, :-1].unfold(1, longest, 1)  # [n, windows, longest]; token j + longest follows window j
    window_count = windows.shape[1]
    agrees = (windows == texts[:, None, -longest:]) & (windows != MASK)
    # A window's match is how many of MATCH_LENGTHS fit between its last difference and its end.
    columns_after = torch.arange(longest - 1, -1, -1, device=texts.device)
    lengths_that_fit = torch.stack([columns_after >= length for length in MATCH_LENGTHS]).sum(dim=0)
    matches = torch.where(agrees, len(MATCH_LENGTHS), lengths_that_fit).amin(dim=2)
    # The longest match wins, and among equals the latest.
    scores = matches * window_count + torch.arange(window_count, device=texts.device)
    best = scores.amax(dim=1, keepdim=True)
    match = best // window_count
    copy = texts.gather(1, best % window_count + longest).masked_fill(match == 0, MASK)
    return torch.cat([texts[:, -1:], texts[:, -2:-1], copy, match], dim=1)
