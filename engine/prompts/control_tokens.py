"""Control tokens give a prompt its structure: they open a turn, end it, or stand for an image.

A tokenizer turns any text that spells a control token into that token, whoever wrote the text. So we put a secret
mark before each one that we mean, and tokenise every other spelling as plain text. Users' strings are never changed,
so it does not matter how a chat template cuts, joins or quotes them.
"""

import re
import secrets
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from .text import check_text

_PRIVATE_USE = range(0xF0000, 0xFFFFE)
# Publishers often leave these unflagged, so that decoding shows them. They control the model all the same.
_UNFLAGGED_MARKER = re.compile(r"<\|\w+\|>|</?(think|tool_call|tool_response)>")
_BRACKETED = re.compile(r"<.+>|\[.+\]")


def secret_mark() -> str:
    """Make a string that no user can guess, and that changes of case and stripping of spaces leave alone."""
    return "".join(chr(secrets.choice(_PRIVATE_USE)) for _ in range(8))


MARK = secret_mark()


def trusted(text: str) -> str:
    """Mark our own text, so that the control tokens in it stay control tokens in a message's content.

    The result can be joined to users' text like any string. It is valid in this process only.
    """
    return re.sub(r"(?=[<\[])", MARK, text)


def any_of(spellings: Iterable[str]) -> str:
    """Make a regular expression that matches the longest of `spellings`, or nothing at all if there are none."""
    longest_first = sorted(spellings, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


class ControlTokens:
    """One tokenizer's control tokens, and the encoding of text in which some of them are marked.

    They are the tokens flagged as special, the usual markers of reasoning and tools, and any bracketed added token
    in `template_text`, which is a sample of what the chat template writes. Other added tokens are ordinary words.
    """

    def __init__(self, tokenizer: Any, template_text: str = "") -> None:
        self.tokenizer = tokenizer
        self._added_tokens = tokenizer.added_tokens_decoder
        self.spellings = {
            token_id: token.content
            for token_id, token in self._added_tokens.items()
            if _is_control(token, template_text)
        }
        self.special = {token.content for token in self._added_tokens.values() if token.special}
        spelling = any_of(self.spellings.values())
        self.marked_token = re.compile(f"{MARK}({spelling})")
        self._token = re.compile(spelling)
        self._stray_mark = re.compile(f"{MARK}(?!{spelling})")

    def mark(self, text: str) -> str:
        """Mark every control token that the text spells."""
        return self._token.sub(lambda match: MARK + match[0], text)

    def without_stray_marks(self, text: str) -> str:
        """Remove each mark that does not stand before a control token."""
        return self._stray_mark.sub("", text)

    def encode(self, marked_text: str, add_special_tokens: bool = False) -> list[int]:
        """Tokenise text, in which only the marked spellings become control tokens."""
        marked_text = self.without_stray_marks(marked_text)
        text = check_text(marked_text.replace(MARK, ""))
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

        allowed = Counter(self.marked_token.findall(marked_text))
        if add_special_tokens:
            allowed.update(self._count(self.tokenizer.encode("")))
        encoded = self._count(ids)
        # Both counts matter: a normalizer can make a token of text that does not spell it.
        if all(count <= allowed[token] for token, count in encoded.items()) and all(
            text.count(token) <= marked_text.count(MARK + token) for token in encoded
        ):
            return ids
        if not self.tokenizer.is_fast:
            return self._encode_in_pieces(marked_text, add_special_tokens)
        return self._strict_encoder.encode(marked_text, add_special_tokens)

    def _count(self, ids: list[int]) -> Counter[str]:
        return Counter(self.spellings[token_id] for token_id in ids if token_id in self.spellings)

    @cached_property
    def _strict_encoder(self) -> "_StrictEncoder":
        return _StrictEncoder(self.tokenizer.backend_tokenizer, self._added_tokens, self.spellings)

    def _encode_in_pieces(self, marked_text: str, add_special_tokens: bool) -> list[int]:
        """Encode for a tokenizer written in Python, which can be told to match no added token in a piece of text."""
        ids = []
        for index, piece in enumerate(self.marked_token.split(marked_text)):
            is_token = index % 2 == 1
            if is_token:
                ids.append(self.tokenizer.convert_tokens_to_ids(piece))
            else:
                ids += self.tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return self.tokenizer.build_inputs_with_special_tokens(ids) if add_special_tokens else ids


def _is_control(token: AddedToken, template_text: str) -> bool:
    if token.special or _UNFLAGGED_MARKER.fullmatch(token.content):
        return True
    return bool(_BRACKETED.fullmatch(token.content)) and token.content in template_text


class _StrictEncoder:
    """A twin of a tokenizer, which knows each control token only by its marked spelling.

    The twin reads a whole prompt at once, so it puts SentencePiece's leading spaces where the original would. The
    original is shared between threads, and is never changed.
    """

    def __init__(self, original: Tokenizer, added_tokens: dict[int, AddedToken], control: dict[int, str]) -> None:
        self._control = control
        self._twin = Tokenizer(original.model)
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            if getattr(original, stage) is not None:
                setattr(self._twin, stage, getattr(original, stage))

        twins = {token_id: _marked(token) if token_id in control else token for token_id, token in added_tokens.items()}
        self._twin.add_tokens(list(twins.values()))
        self._original_ids = {self._twin.token_to_id(token.content): token_id for token_id, token in twins.items()}

    def encode(self, marked_text: str, add_special_tokens: bool) -> list[int]:
        (encoding,) = self._twin.encode_batch([marked_text], add_special_tokens=add_special_tokens)  # frees the GIL
        unknown = getattr(self._twin.model, "unk_token", None)
        ids = []
        for twin_id, piece, is_frame in zip(encoding.ids, encoding.tokens, encoding.special_tokens_mask, strict=True):
            if is_frame:  # a BOS or EOS that the post-processor put around the text
                ids.append(twin_id)
            elif twin_id in self._original_ids:
                ids.append(self._original_ids[twin_id])
            elif self._control.get(twin_id) == piece and piece != unknown:
                ids += self._spell_out(piece)
            else:
                ids.append(twin_id)
        return ids

    def _spell_out(self, piece: str) -> list[int]:
        """Encode by single characters. A vocabulary may also hold a control token as a word, and match it as one."""
        return [token.id for character in piece for token in self._twin.model.tokenize(character)]


def _marked(token: AddedToken) -> AddedToken:
    return AddedToken(MARK + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
