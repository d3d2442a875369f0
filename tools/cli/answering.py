"""What `generate` and `chat` share: reading the decoding flags, and printing an answer as it comes."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...engine.decode.options import DEFAULT_NEW_TOKENS
from ...engine.prompts.conversation import prompt_ids
from ...engine.prompts.images import check_sight, showing, with_images
from ...engine.structure.schemas import Schema, compile_schema, read_schema, schema_doubts
from ..chat import NO_THINK_IGNORED, Messages, answer_batch, honours_no_think
from ..console import warn
from ..text import read_text
from .arguments import LONGEST_ANSWER, SAMPLING_FLAGS
from .canvas import CanvasPrinter
from .loading import load_model
from .reasoning import AnswerPrinter, opens_reasoning

# Each of these flags is passed to generate() under its own name.
_DECODING_FLAGS = ("method", "max_new_tokens", "block_size", "steps", "threshold", "confidence", "best_of")
_GENERATE_FLAGS = (*_DECODING_FLAGS, "stop_strings", "compile", "temperature", "seed", *SAMPLING_FLAGS)


class Reply(NamedTuple):
    text: str | None  # without the reasoning; None if the model was still reasoning at the end
    output: Any  # all that generate() returned


def generate_options(args: Namespace) -> dict[str, Any]:
    """Return generate()'s options for the flags that were given. A bad schema is refused here, before a model loads."""
    options = {name: getattr(args, name) for name in _GENERATE_FLAGS if getattr(args, name) is not None}
    if args.json_schema:
        options["json_schema"] = _read_schema_file(args.json_schema)
    return options


def system_turns(args: Namespace) -> Messages:
    return [{"role": "system", "content": args.system}] if args.system else []


def load_model_and_tokenizer(args: Namespace) -> tuple[Any, Any]:
    """Load what answers, and warn if its chat template can't do what --no-think asks."""
    model = load_model(args)
    tokenizer = model.default_tokenizer()
    if args.no_think and not honours_no_think(tokenizer):
        warn(NO_THINK_IGNORED)
    return model, tokenizer


def print_reply(
    model: Any, tokenizer: Any, messages: Messages, args: Namespace, images: Sequence[Any] = (), **options: Any
) -> Reply:
    """Print one answer as it comes, and then a line about it on stderr. `options` go to generate()."""
    if images:
        check_sight(model)
    prompt = prompt_ids(tokenizer, showing(messages, len(images)), args.no_think)
    prompt, pixels = with_images(model, prompt, images)
    options = _default_length(model, len(prompt)) | options
    thinking = False if "json_schema" in options else opens_reasoning(tokenizer, prompt)
    printer = AnswerPrinter(tokenizer, thinking)
    streamer = CanvasPrinter(tokenizer) if args.show_steps else printer
    (tokens,), output = answer_batch(model, [prompt], streamer=streamer, **pixels, **options)
    if args.show_steps:  # the canvas went to stderr
        printer.print_tokens(tokens, last=True)
    _print_statistics(output, len(prompt))
    if output.finish_reasons == ["length"] and (printer.is_thinking or args.max_new_tokens is None):
        _warn_of_cut(model, len(prompt), len(tokens), printer.is_thinking)
    return Reply(None if printer.is_thinking else printer.answer, output)


def _default_length(model: Any, prompt_length: int) -> dict[str, int]:
    """Return the option that lets an answer run to its end, unless the repository has chosen a length of its own."""
    defaults = model.generation_defaults()
    if defaults.get("max_length") or defaults.get("max_new_tokens", DEFAULT_NEW_TOKENS) != DEFAULT_NEW_TOKENS:
        return {}
    context = model.limits.context
    room = LONGEST_ANSWER if context is None else max(1, context - prompt_length)
    return {"max_new_tokens": min(LONGEST_ANSWER, room)}


def _warn_of_cut(model: Any, prompt_length: int, length: int, is_thinking: bool) -> None:
    if prompt_length + length == model.limits.context:
        cure = "The model's context is full, so shorten the prompt or the conversation."
    else:
        cure = "Raise --max-new-tokens."
    if is_thinking:
        warn(f"The model was still reasoning after {length:,} tokens, and gave no answer. {cure} Or try --no-think.")
    else:
        warn(f"The answer was cut at {length:,} tokens. {cure}")


def _read_schema_file(file: Path) -> Schema:
    text = read_text(file)
    try:
        schema = read_schema(text)
        compile_schema(schema)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file}: {error}") from error
    for doubt in schema_doubts(schema):
        warnings.warn(doubt, stacklevel=1)  # generate() gives the same warning, but only once the model has loaded
    return schema


def _print_statistics(output: Any, prompt_length: int) -> None:
    stats = output.stats
    print(
        f"[{stats['tokens']} tokens, {stats['tokens'] / stats['seconds']:.0f} a second, "
        f"{output.tokens_per_forward:.2f} a pass; read {stats['prefill_tokens']} of {prompt_length} prompt tokens; "
        f"ended by {output.finish_reasons[0]}]",
        file=sys.stderr,
    )
    if stats["steered"]:
        warn(
            "The token budget ended, so the JSON was closed early and its values may be filler. Raise --max-new-tokens."
        )
