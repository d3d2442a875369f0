"""`diffusion-lfm bench` times decoders side by side, and prints the table."""

from argparse import Namespace

import torch

from ..benchmarks.run import benchmark
from .loading import loading_options


def run(args: Namespace) -> None:
    print(benchmark(args, loading_options(args), torch.get_num_threads()))
