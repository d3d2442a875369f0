"""`diffusion-lfm generate` answers one prompt, or a file of prompts."""

import sys
from argparse import Namespace
from typing import Any

from ...engine.images import read_image
from ...engine.prompts.text import MAX_CHARACTERS, check_length, check_text
from ..chat import user
from ..text import decode_text
from .answering import generate_options, load_model_and_tokenizer, print_reply, system_turns
from .batch import answer_file

_MAX_BYTES_PER_CHARACTER = 4  # in UTF-8, UTF-16 and UTF-32 alike


def run(args: Namespace) -> None:
    options = generate_options(args)
    if args.prompts:
        _answer_file(args, options)
    else:
        _answer_prompt(args, options)


def _answer_file(args: Namespace, options: dict[str, Any]) -> None:
    if args.show_steps:
        raise ValueError("--show-steps draws one prompt's canvas. Leave out --prompts.")
    if args.image:
        raise ValueError("--image goes with one prompt. Leave out --prompts.")
    answer_file(args, options, lambda: load_model_and_tokenizer(args))


def _answer_prompt(args: Namespace, options: dict[str, Any]) -> None:
    if args.output:
        raise ValueError("--output goes with --prompts. For one prompt, redirect stdout.")
    if args.prompt_template is not None:
        raise ValueError("--prompt-template goes with --prompts. For one prompt, write it out.")
    messages = system_turns(args) + user(_read_prompt(args.prompt))
    images = [read_image(file) for file in args.image]
    model, tokenizer = load_model_and_tokenizer(args)
    reply = print_reply(model, tokenizer, messages, args, images, **options)
    if args.json_schema:
        _check_json(reply.output.finish_reasons[0])


def _read_prompt(argument: str | None) -> str:
    if argument is None and sys.stdin.isatty():
        raise ValueError("There is no prompt. Give one as an argument, on stdin, or with --prompts FILE.")
    text = _read_stdin() if argument is None or argument == "-" else argument
    if not text.strip():
        raise ValueError("The prompt is empty. Give some text.")
    return check_text(text)


def _read_stdin() -> str:
    """Read no more than it takes to see that the text is too long. One of its characters may be a byte-order mark."""
    data = sys.stdin.buffer.read(_MAX_BYTES_PER_CHARACTER * (MAX_CHARACTERS + 2))
    fewest_characters = len(data) // _MAX_BYTES_PER_CHARACTER - 1
    check_length(fewest_characters)
    return decode_text(data, "stdin").strip()


def _check_json(finish_reason: str) -> None:
    if finish_reason == "invalid":
        raise RuntimeError("The JSON is invalid: the grammar can't enforce all of the schema. Sample, or simplify it.")
    if finish_reason != "stop":
        raise RuntimeError("The JSON was cut short. Raise --max-new-tokens.")
