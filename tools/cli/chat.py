"""`diffusion-lfm chat` holds a conversation."""

import logging
import sys
from argparse import Namespace
from typing import Any

from ...engine.prompts.text import check_length
from ..chat import user
from ..sampling_defaults import with_default_sampling
from .answering import generate_options, load_model_and_tokenizer, print_reply, system_turns
from .turns import FENCE, is_command, read_turns

logger = logging.getLogger("diffusion_lfm")

HELP = f"""\
/help          Show this.
/reset         Forget the conversation. /clear does the same.
/bye           Leave. /exit and Ctrl+D do the same.
Ctrl+C         Stop the answer, and forget its question.
{FENCE}text{FENCE}     Type a message of several lines. Pasted lines need no quotes."""


def run(args: Namespace) -> None:
    conversation = _Conversation(args)
    if sys.stdin.isatty():
        _say("Type a message, /help for help, or /bye to leave.")
    for turn in read_turns():
        text = turn.strip()
        if text.lower() in ("/bye", "/exit", "/quit"):
            return
        if is_command(text):
            _obey(text.lower(), conversation)
        elif text:
            _answer(turn, conversation)


def _obey(command: str, conversation: "_Conversation") -> None:
    if command in ("/help", "/?"):
        _say(HELP)
    elif command in ("/reset", "/clear"):
        conversation.reset()
        _say("The conversation starts again.")
    else:
        _say(f"{command} is not a command, and was not sent. /help lists them.")


def _answer(turn: str, conversation: "_Conversation") -> None:
    try:
        check_length(len(turn))
        conversation.ask(turn.strip())
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        _say("Stopped.")
    except ValueError as error:
        if not conversation.has_answered:  # a flag may be at fault, and there is nothing to lose
            raise
        logger.error("%s The conversation is kept; /reset starts a new one.", error)


def _say(text: str) -> None:
    print(text, file=sys.stderr)


class _Conversation:
    """The turns so far, and the cache that spares the model from reading them again."""

    def __init__(self, args: Namespace) -> None:
        self._args = args
        self._options = generate_options(args)
        self._model, self._tokenizer = load_model_and_tokenizer(args)
        if not self._model.limits.has_own_sampler and args.temperature is None:
            self._options = with_default_sampling(self._model, {}) | self._options
        self.has_answered = False
        self.reset()

    def reset(self) -> None:
        self._messages = system_turns(self._args)
        self._cache: Any = None

    def ask(self, question: str) -> None:
        """Print the answer, and keep it without its reasoning. If none comes, the conversation stays as it was."""
        messages = self._messages + user(question)
        options = self._options | {"past_key_values": self._cache}
        reply = print_reply(self._model, self._tokenizer, messages, self._args, **options)
        self.has_answered = True
        if reply.text is not None:
            self._messages = [*messages, {"role": "assistant", "content": reply.text}]
            self._cache = reply.output.past_key_values
