"""`diffusion-lfm self-test` compares the fast paths with the reference path, and prints the report."""

from argparse import Namespace

from .loading import announce, read_model


def run(args: Namespace) -> int:
    model = read_model(args)
    report = model.self_test(model.default_tokenizer(), compile=args.compile)
    announce(model, args)
    print(report)
    return 0 if report else 1
