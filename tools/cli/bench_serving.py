"""`diffusion-lfm bench-serving` times the server under load, and prints the table."""

from argparse import Namespace

import torch

from ..benchmarks.serving import benchmark_serving
from .loading import loading_options, with_repository


def run(args: Namespace) -> None:
    args = with_repository(args)
    print(benchmark_serving(args, loading_options(args), torch.get_num_threads()))
