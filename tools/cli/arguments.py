"""Every command's flags. Nothing here imports torch."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, RawDescriptionHelpFormatter
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

from ...engine.decode.options import CONFIDENCES, DEFAULT_NEW_TOKENS, METHODS
from ...engine.decode.params import SAMPLING_OPTIONS
from .. import SHIPPED, VERSION
from ..benchmarks import arguments as benchmark_arguments
from ..serve import command as serve_command
from ..training.recipe import NO_THINK_HELP, Recipe

SAMPLING_FLAGS = [name for name, option in SAMPLING_OPTIONS.items() if option.kind in (int, float)]
"""Each sampling option that is a single number has a flag."""
LONGEST_ANSWER = 8192
"""Without --max-new-tokens, the answer to one prompt may have so many tokens, its reasoning included."""

_MODELS_TO_TRY = """\
models to try, as in `diffusion-lfm chat -m MODEL`:
  HuggingFaceTB/SmolLM2-135M-Instruct   the default: tiny, and quick to download
  HuggingFaceTB/SmolLM2-1.7B-Instruct   better answers; add --quantize int4 for speed
  HuggingFaceTB/SmolLM3-3B              reasons before it answers, and calls tools
  LiquidAI/LFM2.5-1.2B-Instruct         a hybrid of convolutions and attention
  model.gguf, owner/repository:Q4_K_M   a GGUF file, on disk or on the Hub"""


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="diffusion-lfm",
        description="Block-diffusion decoding for LFM and Llama models.\nResults go to stdout, and the rest to stderr.",
        epilog=_MODELS_TO_TRY,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command in _COMMANDS:
        subparsers.add_parser(
            command.name,
            parents=[command_parser(command.name)],
            help=command.summary,
            description=command.summary,
            epilog=_MODELS_TO_TRY if _model_flags in command.flag_groups else None,
            formatter_class=RawDescriptionHelpFormatter,
        )
    return parser


def command_parser(name: str) -> ArgumentParser:
    """Return a parser that has just the flags of one command."""
    parser = ArgumentParser(add_help=False)
    (command,) = (command for command in _COMMANDS if command.name == name)
    for add_flags in command.flag_groups:
        add_flags(parser)
    return parser


def positive(text: str) -> int:
    number = int(text)
    if number < 1:
        raise ArgumentTypeError(f"must be at least 1, not {text}")
    return number


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _model_flags(parser: ArgumentParser) -> None:
    """Add the flags that choose a whole model: a backbone or a repository, and perhaps a drafter for it."""
    add = parser.add_argument_group("model").add_argument
    add(
        "-m",
        "--model",
        default=str(SHIPPED),
        metavar="MODEL",
        help="a Hub id, a folder or a GGUF file: any model, LoRA or Diffusion LFM repository (suggestions are below)",
    )
    add("--drafter", metavar="ID", help="context, a DFlash or DSpark drafter, or a Diffusion LFM repository")
    add("--base-model", metavar="ID", help="another backbone for the Diffusion LFM repository in --model")
    _loading_flags(add)


def _backbone_flags(parser: ArgumentParser) -> None:
    """Add the flags that choose only a backbone, to train an adapter for."""
    add = parser.add_argument_group("model").add_argument
    add(
        "--base-model",
        "--model",
        "-m",
        metavar="ID",
        required=True,
        help="the causal LM to adapt: a Hub id, a folder or a GGUF file",
    )
    _loading_flags(add)


def _loading_flags(add: Callable[..., object]) -> None:
    add("--base-revision", metavar="REV", help="the backbone's branch, tag or commit")
    add(
        "--dtype",
        choices=("auto", "float32", "bfloat16", "float16"),
        default="auto",
        help="default: the backbone's own",
    )
    add("--quantize", choices=("int8", "int4"), help="hold the backbone in 8 or 4 bits, on the CPU")
    add("--device-map", metavar="DEVICE", help="cpu, cuda, auto, ... (default: this process's accelerator, or the CPU)")
    add(
        "--threads",
        type=positive,
        metavar="N",
        help="default: $OMP_NUM_THREADS, or else the cores that the affinity and a container's CPU quota allow",
    )
    add("--trust-base-code", action="store_true", help="let the backbone run Python code from its own repository")
    add(
        "--compile",
        action=BooleanOptionalAction,
        help="CUDA graphs on a GPU; on a CPU the native engine, which is the default there",
    )


def _decoding_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("decoding").add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--no-think", action="store_true", help=NO_THINK_HELP)
    add("--method", choices=METHODS, help="default: speculative, or steps for a merged or block-diffusion checkpoint")
    add(
        "--max-new-tokens",
        type=positive,
        metavar="N",
        help=f"default: {LONGEST_ANSWER:,} or what the context leaves; for a file of prompts, {DEFAULT_NEW_TOKENS}",
    )
    add("--block-size", type=positive, metavar="N", help="positions on the canvas")
    add(
        "--steps",
        type=positive,
        metavar="N",
        help="passes for each block; selects the steps method (a block-diffusion checkpoint: 4, 8 or 32; default 8)",
    )
    add(
        "--threshold", type=float, metavar="P", help="the confidence that commits a token; selects the threshold method"
    )
    add("--confidence", choices=CONFIDENCES, help="how --steps and --threshold measure confidence")
    add("--best-of", type=positive, metavar="N", help="sample N answers and keep the best")
    add("--stop", action="append", dest="stop_strings", metavar="TEXT", help="stop after this text; may be repeated")
    add("--json-schema", type=Path, metavar="FILE", help="answer in JSON that satisfies this schema")
    add("--show-steps", action="store_true", help="draw the canvas filling in, on stderr")


def _sampling_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add(
        "--temperature", type=float, metavar="T", help="0 is greedy (default: in chat the model's own, and otherwise 0)"
    )
    add("--seed", type=int, metavar="N", help="repeats a sampled answer")
    for name in SAMPLING_FLAGS:
        option = SAMPLING_OPTIONS[name]
        add(_flag(name), type=option.kind, metavar="N" if option.kind is int else "X", help=option.help)


def _generate_flags(parser: ArgumentParser) -> None:
    add_source = parser.add_mutually_exclusive_group().add_argument
    add_source("prompt", nargs="?", help="the prompt; - or nothing reads stdin")
    add_source("--prompts", type=Path, metavar="FILE", help="JSON Lines, JSON, CSV or text; answers as JSON Lines")
    add = parser.add_argument
    add("--output", type=Path, metavar="FILE", help="with --prompts: write here, and resume if interrupted")
    add(
        "--prompt-template",
        metavar="TEXT",
        help='with --prompts: build each from its fields, as in "Summarise: {text}"',
    )
    add(
        "--image", type=Path, action="append", default=[], metavar="FILE", help="for a vision backbone; may be repeated"
    )
    add("--batch-size", type=positive, default=8, metavar="N", help="with --prompts (default: 8)")


def _train_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="DIR", help="the repository to write; the same command resumes")
    add(
        "--prompts",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="prompts, with or without answers",
    )
    add_start = parser.add_mutually_exclusive_group().add_argument
    add_start("--init-from", metavar="REPO", help="go on from this adapter, and keep its shape")
    add_start(
        "--transfer-from",
        metavar="REPO",
        help="start from an adapter for another backbone with this tokenizer, or none (default: the shipped one, "
        "for a wider relative of its backbone)",
    )
    add("--trace-dir", type=Path, metavar="DIR", help="where the backbone's states are kept; runs may share it")
    add("--save-seconds", type=float, default=120, metavar="S", help="time between checkpoints (default: 120)")


def _recipe_flags(parser: ArgumentParser) -> None:
    """Add a flag for each field of the training recipe. The type of its default decides the type of the flag."""
    add = parser.add_argument_group("recipe").add_argument
    for option in fields(Recipe):
        default = option.default
        text = option.metadata["help"]
        text_with_default = text if default is None else f"{text} (default: {default})"
        if isinstance(default, bool):
            add(_flag(option.name), action="store_true", help=text)
        elif isinstance(default, float):
            add(_flag(option.name), type=float, default=default, metavar="X", help=text_with_default)
        else:
            add(_flag(option.name), type=int, default=default, metavar="N", help=text_with_default)


def _bench_flags(parser: ArgumentParser) -> None:
    benchmark_arguments.add_arguments(parser, positive)


def _bench_serving_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompts", type=Path, required=True, metavar="FILE", help="each is asked once in a measurement")
    add("--every", type=positive, default=1, metavar="N", help="use every Nth prompt")
    add("--llama-server", type=Path, metavar="FILE", help="llama.cpp's server program, to time beside ours")
    add("--gguf", type=Path, metavar="FILE", help="the same backbone for it, with its tokenizer")
    add("--clients", type=positive, nargs="+", default=[1, 4, 16], metavar="N", help="default: 1 4 16")
    add("--max-new-tokens", type=positive, default=128, metavar="N", help="default: 128")
    add("--system-tokens", type=positive, default=1000, metavar="N", help="of the cached prompt (default: 1000)")
    add("--repeats", type=positive, default=3, metavar="N", help="default: 3")
    add("--output", type=Path, default=Path("bench-results"), metavar="DIR", help="gets serving.json and .md")


def _cache_flags(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "clear"), default="list", help="default: list")
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a name as for -m, a folder, or a part of a label")


def _demo_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: loopback only")
    parser.add_argument("--port", type=positive, default=7860, help="default: 7860")


class _Command(NamedTuple):
    """A sub-command. The module of the same name in this package runs it."""

    name: str
    summary: str
    flag_groups: list[Callable[[ArgumentParser], None]]


_COMMANDS = (
    _Command(
        "generate",
        "Answer a prompt, stdin, or a file of prompts.",
        [_generate_flags, _decoding_flags, _sampling_flags, _model_flags],
    ),
    _Command(
        "chat",
        "Talk with a model. /help lists the chat's commands, and /bye leaves.",
        [_decoding_flags, _sampling_flags, _model_flags],
    ),
    _Command(
        "serve",
        "Serve OpenAI's, Anthropic's and Ollama's protocols.",
        [serve_command.add_arguments, _model_flags],
    ),
    _Command("self-test", "Check prefix reuse against the reference path. Exits with 1 if it is off.", [_model_flags]),
    _Command(
        "train",
        "Train an adapter for a frozen backbone, and write a loadable repository.",
        [_train_flags, _backbone_flags, _recipe_flags],
    ),
    _Command("bench", "Time decoders side by side, and write JSON, a table and a chart.", [_bench_flags, _model_flags]),
    _Command(
        "bench-serving",
        "Time the server under load, beside generate() and llama.cpp's server.",
        [_bench_serving_flags, _model_flags],
    ),
    _Command("cache", "List or clear the kernels, packed weights and verdicts that are kept on disk.", [_cache_flags]),
    _Command("demo", "Serve the Gradio demo.", [_demo_flags, _model_flags]),
)
