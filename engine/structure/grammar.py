"""A position in a grammar: which tokens may come next, which must, and a valid end in reserve."""

import copy

import torch
from torch import Tensor

from .callbacks import call_guarded
from .closing import MAX_CHOICES, Search
from .matchers import complaint, make_matcher
from .scanner import JsonScanner
from .vocabulary import Vocabulary

MAX_FIRST_TOKENS = 256  # from which `fit_closing` starts a search
FITTING_CHOICES = 8 * MAX_CHOICES  # in all the searches that `fit_closing` tries
CHOICES_PER_TOKEN = 32  # on average, in searches that bring nothing
AMPLE_ROOM = 16  # tokens beyond the last known closing, within which decoding goes on though no new one is found


class Grammar:
    """A grammar, and the text that has followed it so far.

    It keeps a `closing` in reserve: tokens that would end the text validly from here. When the model's next token would
    leave no room for an end, the closing is taken instead, and the text is `steered`.
    """

    def __init__(self, vocabulary: Vocabulary, source: str, is_json: bool) -> None:
        self.vocabulary = vocabulary
        self.matcher = make_matcher(vocabulary.tokens, source)
        self.scanner = JsonScanner() if is_json else None
        self.closing: list[int] | None = None
        self.steered = False
        # Where the matcher fails, a draft's copy is merely exhausted. The original raises, if the text does go there.
        self.tentative = False
        self._search_order: bytes | None = None  # an order of bytes that worked where the usual one failed
        self._search_choices = 0  # the cost of the latest search
        self._tokens_until_search = 0  # the pause after a search that brought nothing
        self._raise_if_failed()

    def copy(self) -> "Grammar":
        other = copy.copy(self)
        other.matcher = self.matcher.deep_copy()
        other.scanner = copy.copy(self.scanner)
        return other

    @property
    def complete(self) -> bool:
        """Whether the text so far is valid as it stands."""
        return self.matcher.is_accepting()

    @property
    def exhausted(self) -> bool:
        """Whether nothing more may follow."""
        return self.matcher.is_stopped()

    def forbidden(self) -> Tensor:
        """Return a mask over the vocabulary, which is True for each token that may not come next."""
        bias = call_guarded(self.matcher.compute_logit_bias)
        self._raise_if_failed()
        allowed = torch.frombuffer(bytearray(bias), dtype=torch.uint8)
        return allowed[: self.vocabulary.size] == 0

    def start(self, room: int = MAX_CHOICES) -> list[int]:
        """Return the tokens that the grammar starts with. The whole text may have `room` tokens."""
        forced = self._consume([])
        self.closing = self._find_closing(room - len(forced))
        return forced

    def fit_closing(self, room: int) -> bool:
        """Try to get a closing of at most `room` tokens, if need be by starting it with other tokens, longest first."""
        if _fits(self.closing, room):
            return True
        allowed = [] if self.exhausted else (~self.forbidden()).nonzero().flatten().tolist()
        longest_first = sorted(allowed, key=lambda token: -self.vocabulary.lengths[token])
        choices_left = FITTING_CHOICES
        for token in longest_first[:MAX_FIRST_TOKENS]:
            trial = self.copy()
            opening = [token, *trial._consume([token])]
            rest = trial._find_closing(room - len(opening))
            if rest is not None and len(opening) + len(rest) <= room:
                self.closing = opening + rest
                return True
            choices_left -= trial._search_choices
            if choices_left < 0:
                break
        return False

    def advance(self, token: int, room: int | None) -> tuple[list[int], list[int]]:
        """Take an allowed token, unless a valid end would then not fit in `room` tokens.

        Return the token in a list, which is empty if it was not taken, and then the forced tokens that follow.
        """
        scanner_before = copy.copy(self.scanner)
        closing_before = self.closing
        forced = self._consume([token])
        if room is None:
            return [token], forced

        taken = [token, *forced]
        room_left = room - len(taken)
        self._update_closing(taken, room_left)
        if closing_before is None or len(closing_before) > room:  # going back would not help
            return [token], forced
        room_needed = len(closing_before) + AMPLE_ROOM if self.closing is None else len(self.closing)
        if room_needed <= room_left:
            return [token], forced

        self.matcher.rollback(len(taken))
        self.scanner = scanner_before
        self.closing = []
        self.steered = True
        self._consume(closing_before)
        return [], closing_before

    def _raise_if_failed(self) -> None:
        if self.matcher.is_error() and not self.tentative:
            raise ValueError(
                f"The grammar can't be followed: {complaint(self.matcher)}. Simplify it, and lower its large counts."
            )

    def _consume(self, tokens: list[int]) -> list[int]:
        """Consume `tokens` and the tokens that they force. Return the forced ones."""
        self.matcher.consume_tokens(tokens)
        forced = [] if self.exhausted else call_guarded(self.matcher.compute_ff_tokens)
        self.matcher.consume_tokens(forced)
        self._raise_if_failed()
        if self.scanner:
            self.scanner.feed(self.vocabulary.tokens.decode_bytes(tokens + forced))
        return forced

    def _update_closing(self, taken: list[int], room: int) -> None:
        """Keep the closing if it still works after the tokens just `taken`, and otherwise search for a new one."""
        self.closing = self._what_still_closes(taken)
        if _fits(self.closing, room):
            self._tokens_until_search = 0
        elif self._tokens_until_search:
            self._tokens_until_search -= 1
        else:
            self.closing = self._find_closing(room)
            if not _fits(self.closing, room):
                self._tokens_until_search = min(self._search_choices // CHOICES_PER_TOKEN, max(room, 0) // 2)

    def _what_still_closes(self, taken: list[int]) -> list[int] | None:
        """Return what is left of the closing, if it still works. Inside a string it usually does."""
        if self.closing is None:
            return None
        if self.closing[: len(taken)] == taken:
            return self.closing[len(taken) :]
        if self.exhausted:
            return []
        with_eos = [*self.closing, self.vocabulary.tokens.eos_token]
        return self.closing if self.matcher.validate_tokens(with_eos) == len(with_eos) else None

    def _find_closing(self, room: int) -> list[int] | None:
        """Search for a short way to a valid end. What is found may still be longer than `room` tokens."""
        search = Search(self.matcher, self.vocabulary, self.scanner, room)
        closing = search.run(self._search_order)
        self._search_choices = search.choices
        if closing is not None:
            return closing

        other_order = search.other_order()
        if other_order is None:
            return None
        search = Search(self.matcher, self.vocabulary, self.scanner, room)
        closing = search.run(other_order)
        self._search_choices += search.choices
        if closing is not None:
            self._search_order = other_order
        return closing


def _fits(closing: list[int] | None, room: int) -> bool:
    return closing is not None and len(closing) <= room
