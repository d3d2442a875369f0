"""The limits on text that is about to be tokenised."""

import re

# A tokenizer takes about 50 bytes of memory for each character, so length is checked before tokens can be counted.
MAX_CHARACTERS = 2_000_000  # 15 for each token of a 128k context


def check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise ValueError(
            f"The text is too long for the context: it is over the limit of {MAX_CHARACTERS:,} characters. Shorten it."
        )


def check_text(text: str) -> str:
    """Return the text, or refuse it if a tokenizer can't take it."""
    check_length(len(text))
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("The text holds half of a surrogate pair, or bytes that are not text. Write it as UTF-8.")
    return text
