"""`diffusion-lfm chat` holds a conversation, with one line of stdin for each turn."""

import sys
from argparse import Namespace
from typing import Any

from ...engine.prompts.text import MAX_CHARACTERS, check_length
from ..chat import user
from .answering import generate_options, load_model_and_tokenizer, print_reply, system_turns
from .streams import read_lines


def run(args: Namespace) -> None:
    conversation = _Conversation(args)
    for line in read_lines("> ", limit=MAX_CHARACTERS + 1):
        text = line.strip()
        if text == "/exit":
            return
        if text == "/reset":
            conversation.reset()
        elif text:
            try:
                check_length(len(line))
                conversation.ask(text)
            except ValueError as error:
                if not conversation.has_begun:
                    raise
                print(f"{error} The conversation is kept; /reset starts a new one.", file=sys.stderr)


class _Conversation:
    """The turns so far, and the cache that spares the model from reading them again."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._options = generate_options(args)
        self._model, self._tokenizer = load_model_and_tokenizer(args)
        self.reset()

    @property
    def has_begun(self) -> bool:
        return self._cache is not None

    def reset(self) -> None:
        self._messages = system_turns(self._args)
        self._cache: Any = None

    def ask(self, question: str) -> None:
        """Print the answer. If that fails, the conversation stays as it was."""
        messages = self._messages + user(question)
        options = self._options | {"past_key_values": self._cache}
        reply = print_reply(self._model, self._tokenizer, messages, self._args, **options)
        self._messages = [*messages, {"role": "assistant", "content": reply.text}]
        self._cache = reply.output.past_key_values
