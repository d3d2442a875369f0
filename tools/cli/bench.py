"""`diffusion-lfm bench` times decoders side by side, and prints the table."""

from argparse import Namespace

import torch

from ..benchmarks.run import benchmark
from .loading import loading_options, with_repository


def run(args: Namespace) -> None:
    args = with_repository(args)
    print(benchmark(args, loading_options(args), torch.get_num_threads()))
