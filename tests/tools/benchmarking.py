"""What the benchmarks' tests share: a short way to run one, made-up reports, and a stand-in for llama-server."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from diffusion_lfm.tools.benchmarks.arguments import add_arguments
from diffusion_lfm.tools.benchmarks.run import benchmark

MACHINE = {"bandwidth": 20e9, "mean_bandwidth": 12e9, "refused": []}


def bench(repository, *words):
    parser = ArgumentParser()
    add_arguments(parser, int)
    return benchmark(parser.parse_args(list(map(str, words)), Namespace(model=repository, compile=None)), {}, 1)


def entry(spec, first_token, seconds, tokens=11, passes=11, **more):
    run = {"category": "all", "answers": 1, "same": 1, "denoising": 0, "prompt_tokens": 100, "tokens": tokens}
    run |= {"passes": passes, "bytes_read": passes * 1e9, "first_token": first_token, "seconds": seconds}
    return {"spec": spec, "weight_bytes": 1e9, "peak_bytes": None, "runs": [run], **more}


def stand_in_server(folder):
    """Return a new program in the folder, which will log its requests to requests.jsonl there."""
    program = folder / "llama-server"
    program.write_text(f"#!{sys.executable}\n" + Path(__file__).with_name("llama_server_stand_in.py").read_text())
    program.chmod(0o700)
    return program
