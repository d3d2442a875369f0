"""The arguments of `diffusion-lfm bench`, without those that load a model. This module imports nothing heavy."""

from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

from .shapes import SHAPES
from .suites import QUANTISED_TYPES, SUITES


def add_arguments(parser: ArgumentParser, positive: Callable[[str], int]) -> None:
    """Add the benchmark's flags. `positive` is the command line's type for a count."""
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--prompts", type=Path, metavar="FILE", help="prompts, each with an optional category")
    source("--schemas", type=Path, metavar="FILE", help="JSON Lines of {schema, category}, to time structured output")
    source(
        "--images", type=Path, nargs="+", metavar="FILE", help="different pictures, for a vision backbone to describe"
    )
    source("--random-prompts", action="store_true", help="random tokens, with answers that no EOS ends")
    source("--shape", choices=SHAPES, nargs="+", help="random weights in real LFM shapes, on random prompts")

    add = parser.add_argument
    add("--suite", choices=SUITES, help="a named set of contenders (default: by the input)")
    add("--contender", action="append", metavar="SPEC", help="in place of a suite: transformers, steps,steps=4, ...")
    add(
        "--rival",
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="also time the llama-server that this command starts; ratios are to the best llama.cpp or rival",
    )
    add("--sampled", nargs="+", default=[], metavar="CATEGORY", help="also time these at temperature 0.8, top_p 0.95")
    add("--every", type=positive, default=1, metavar="N", help="use every Nth prompt")
    add("--max-new-tokens", type=positive, metavar="N", help="default: 128, 256 with --schemas, or the shape's")
    add(
        "--prompt-tokens",
        type=positive,
        nargs="+",
        default=[1024],
        metavar="N",
        help="of a random prompt; several lengths get a table each (default: 1024)",
    )
    add("--repeats", type=positive, default=1, metavar="N", help="random prompts of each length (default: 1)")
    add(
        "--write-gguf",
        choices=QUANTISED_TYPES,
        help="time nothing, and write each --shape as DIR/SHAPE-TYPE.gguf, to give to --model later",
    )
    add("--batch-size", type=positive, default=1, metavar="N", help="default: 1")
    add("--output", type=Path, default=Path("bench-results"), metavar="DIR", help="gets SUITE.json, .md and .svg")
