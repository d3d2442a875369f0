"""`diffusion-lfm train` trains an adapter, and prints the folder of the repository that it wrote."""

from argparse import Namespace
from dataclasses import fields

from ...engine.hub.loading import Source
from ..console import processes
from ..training.recipe import Recipe
from ..training.run import train
from .loading import placement_options


def run(args: Namespace) -> None:
    recipe = Recipe(**{option.name: getattr(args, option.name) for option in fields(Recipe)})
    train(
        Source.at(args.base_model, args.base_revision, {}, args.trust_base_code),
        args.output,
        recipe,
        args.prompts,
        init_from=args.init_from,
        transfer_from=args.transfer_from,
        trace_dir=args.trace_dir,
        save_seconds=args.save_seconds,
        compiled=args.compile,
        **placement_options(args),
    )
    if processes().is_main_process:
        print(args.output)
