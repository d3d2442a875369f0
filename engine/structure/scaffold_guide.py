"""The guide for a scaffold: it forces the fixed texts, and lets the model fill the scaffold slots between them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .base import Guide
from .grammar import Grammar
from .matchers import brief
from .patterns import regex_grammar
from .scaffold import Slot
from .vocabulary import Vocabulary


@dataclass(frozen=True)
class _Section:
    """A scaffold slot, and the fixed text after it."""

    slot: Slot
    grammar: Grammar | None  # for the slot's regex, already started
    opening: list[int]  # the tokens that the regex forces first
    fixed_tokens: list[int]


class ScaffoldGuide(Guide):
    """Writes a scaffold section by section."""

    def __init__(self, scaffold: Sequence[str | Slot], tokenizer: Any, eos: tuple[int, ...], vocab_size: int) -> None:
        self.eos = eos
        self._text = _FixedText(tokenizer)
        self._first_tokens = self._text.encode(scaffold[0]) if scaffold and isinstance(scaffold[0], str) else []

        start_grammar = cache(partial(_start_grammar, tokenizer, eos, vocab_size))  # slots that are alike share one
        self._sections: list[_Section] = []
        for piece, next_piece in pairwise([*scaffold, None]):
            if isinstance(piece, Slot):
                grammar, opening = start_grammar(piece.regex, piece.max_tokens)
                fixed_tokens = self._text.encode(next_piece) if isinstance(next_piece, str) else []
                self._sections.append(_Section(piece, grammar, opening, fixed_tokens))

        # A special token in a slot would vanish from the decoded text, or be read as a new turn.
        self._special_mask = torch.zeros(vocab_size, dtype=torch.bool)
        self._special_mask[[token for token in self._text.special_ids.difference(eos) if token < vocab_size]] = True

        self.section = -1
        self.grammar: Grammar | None = None  # of the present slot
        self._values: list[
            list[int]
        ] = []  # the tokens of each slot begun; copies share it, so never change it in place
        self._steered = False
        self._all_matched = True

    def start(self, room: int) -> list[int]:
        return self._first_tokens + self._next_section()

    def forbidden(self) -> Tensor:
        if self.grammar is None:
            return self._special_mask
        forbidden = self.grammar.forbidden()
        if self.grammar.complete:
            forbidden[self._present.fixed_tokens[:1]] = False
        return forbidden

    def advance(self, token: int, room: int | None) -> tuple[list[int], list[int]]:
        if self._may_end_slot and self._ends_slot(token):
            return [], self._next_section()
        if self.grammar:
            picked, forced = self.grammar.advance(token, self.slot_room())
            self._steered |= self.grammar.steered
        else:
            picked = [token]
            forced = []
        self._values = [*self._values[:-1], self._values[-1] + picked + forced]
        if self._slot_is_full:
            forced = forced + self._next_section()
        return picked, forced

    def copy(self) -> "ScaffoldGuide":
        other = copy.copy(self)
        other.grammar = self.grammar.copy() if self.grammar else None
        return other

    def is_valid(self) -> bool:
        """A slot can reach its limit unmatched, where the search for a closing has lost its way."""
        return self._all_matched

    def names(self) -> set[str]:
        return {section.slot.name for section in self._sections if section.slot.name is not None}

    @property
    def paused(self) -> bool:
        if self.pause_at is None:
            return False
        return any(section.slot.name == self.pause_at for section in self._sections[: self.section + 1])

    @property
    def steered(self) -> bool:
        return self._steered

    def slot_room(self) -> int:
        return self._present.slot.max_tokens - len(self._values[-1])

    def text_after(self, token_count: int) -> list[int]:
        return self._present.fixed_tokens if token_count >= self.slot_room() else []

    def slots(self, length: int) -> dict[str, str]:
        """Return the text of each named scaffold slot that began within the output's first `length` tokens."""
        texts = {}
        start = len(self._first_tokens)
        for section, value in zip(self._sections, self._values, strict=False):
            if section.slot.name is not None and start <= length:
                texts[section.slot.name] = self._text.decode(value[: length - start])
            start += len(value) + len(section.fixed_tokens)
        return texts

    @property
    def _present(self) -> _Section:
        return self._sections[self.section]

    @property
    def _may_end_slot(self) -> bool:
        return self.grammar is None or self.grammar.complete

    @property
    def _slot_is_full(self) -> bool:
        if self.slot_room() <= 0:
            return True
        return self.grammar is not None and (self.grammar.exhausted or self.grammar.steered)

    def _ends_slot(self, token: int) -> bool:
        """Whether the token is an EOS, or begins the next fixed text, perhaps with more punctuation attached."""
        first_fixed = self._present.fixed_tokens[:1]
        if token in self.eos or first_fixed == [token]:
            return True
        text = self._text.decode([token])
        fixed_start = self._text.decode(first_fixed)
        return bool(fixed_start.strip(" ")) and text.startswith(fixed_start) and not any(map(str.isalnum, text))

    def _next_section(self) -> list[int]:
        """End this slot, and begin the next one that leaves the model a choice. Return the tokens that this forces."""
        forced: list[int] = []
        while True:
            if self.section >= 0:
                self._all_matched &= self._may_end_slot
                forced += self._present.fixed_tokens
            self.section += 1
            if self.section == len(self._sections):
                self.done = True
                return [*forced, self.eos[0]]
            section = self._present
            self.grammar = section.grammar.copy() if section.grammar else None
            self._values = [*self._values, section.opening]
            forced += section.opening
            if not self._slot_is_full:
                return forced


def _start_grammar(
    tokenizer: Any, eos: tuple[int, ...], vocab_size: int, regex: str | None, max_tokens: int
) -> tuple[Grammar | None, list[int]]:
    """Return the grammar of a slot's regex, with a closing that fits the slot, and the tokens that it forces first."""
    if regex is None:
        return None, []
    try:
        grammar = Grammar(Vocabulary.of(tokenizer, vocab_size, eos), regex_grammar(regex), is_json=False)
        opening = grammar.start(max_tokens)
        fits = grammar.fit_closing(max_tokens - len(opening))
    except ValueError as error:
        raise ValueError(f"The scaffold's regex {brief(regex)!r} is not usable. {error}") from error
    if not fits:
        raise ValueError(
            f"No match for the scaffold's regex {brief(regex)!r} was found within max_tokens={max_tokens}. "
            "Raise max_tokens, or simplify the regex."
        )
    return grammar, opening


class _FixedText:
    """Turns a scaffold's fixed text into tokens that read exactly as it does, even where it spells a special token."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.special_ids = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def encode(self, text: str) -> list[int]:
        """Some tokenizers put a space before a text that stands alone, so the text is also tried after a newline."""
        newline = self._plain_tokens("\n")
        alone = self._plain_tokens(text)
        after_newline = self._plain_tokens("\n" + text)[len(newline) :]
        for tokens in (alone, after_newline):
            if self.decode(newline + tokens) == self.decode(newline) + text:
                return tokens
        raise ValueError(f"The tokenizer can't write the scaffold's text {brief(text)!r} exactly. Change that text.")

    def _plain_tokens(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        if self.special_ids.isdisjoint(tokens):
            return tokens
        return self._private_tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    @cached_property
    def _private_tokenizer(self) -> Any:
        """`split_special_tokens` changes a tokenizer's state, which other threads must not see."""
        return copy.deepcopy(self._tokenizer)
