"""`diffusion-lfm bench-serving`: our server beside llama.cpp's and beside generate(), under load over HTTP.

Both servers get the same token ids and decode greedily. One runs at a time, and it is started anew for each
measurement, so that no prompt is found in a cache that an earlier measurement has filled.
"""

import random
import statistics
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from ...engine.files import write_bytes, write_json
from ...engine.hub.formats import FORMAT_VERSION
from ...engine.prompts.conversation import prompt_ids
from ...modeling_diffusion_lfm import DiffusionLFMForCausalLM
from ..chat import Messages, answer_batch, user
from ..console import tell
from ..records import read_records
from ..summary import describe_model
from .machine import describe
from .models import forget_answers
from .one_client import GENERATE, Speeds, speeds_in_turns
from .report import markdown
from .server_process import complete, running_server

OUR_SERVER = "diffusion-lfm serve"
LLAMA_SERVER = "llama-server"
UNCACHED_ROW = "First token, uncached, ms"
CACHED_ROW = "First token, cached, ms"

Measurements = dict[str, dict[str, list[float]]]
"""For each row of the table and each contender, a value from every repeat."""


def benchmark_serving(args: Namespace, loading: dict[str, Any], threads: int) -> str:
    """Write serving.json and serving.md into `args.output`, and return the table."""
    _check_rival_files(args)
    records = read_records(args.prompts)[:: args.every]
    if len(records) < max(args.clients):
        raise ValueError(f"{len(records)} prompts can't keep {max(args.clients)} clients busy. Give more prompts.")
    model = DiffusionLFMForCausalLM.from_pretrained(args.model, **loading)
    tell(describe_model(model, args.compile))
    prompts = [prompt_ids(model.default_tokenizer(), record.question) for record in records]

    commands = {OUR_SERVER: _our_command(args, loading)}
    if args.gguf:
        context = args.system_tokens + max(map(len, prompts)) + args.max_new_tokens
        commands |= _llama_commands(args, context, threads)
    runs = _measure(args, model, prompts, commands)
    conversations = [user("Hi"), *(record.question for record in records)]
    in_turns = [_measure_in_turns(args, model, conversations, commands[OUR_SERVER]) for _ in range(args.repeats)]

    report = {
        "format_version": FORMAT_VERSION,
        "machine": describe(model, threads),
        "commands": commands,
        "runs": runs,
        "one_client_in_turns": in_turns,
    }
    table = f"{_table(runs, [GENERATE, *commands])}\n{_turns_table(in_turns)}"
    write_json(args.output / "serving.json", report)
    write_bytes(args.output / "serving.md", table.encode())
    return table


def _check_rival_files(args: Namespace) -> None:
    if bool(args.llama_server) != bool(args.gguf):
        raise ValueError("--llama-server and --gguf go together. Give both, or neither.")
    for file in (args.llama_server, args.gguf):
        if file and not file.is_file():
            raise FileNotFoundError(f"There is no file {file}. Check the path.")


def _measure(args: Namespace, model: Any, prompts: list[list[int]], commands: dict[str, list[str]]) -> Measurements:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    greeting = prompt_ids(model.default_tokenizer(), user("Hi"))
    all_tokens = [token for prompt in prompts for token in prompt]
    system_prompt = random.Random(0).choices(all_tokens, k=args.system_tokens)
    questions = sorted(prompts, key=len)[:2]  # A long question would hide what the cache saves.
    generate = partial(_generate, model, args.max_new_tokens, args.compile)
    generate(greeting)

    runs: Measurements = defaultdict(lambda: defaultdict(list))
    for _ in range(args.repeats):
        forget_answers(model, args.compile)  # The servers forget too, by starting anew.
        runs[_throughput_row(1)][GENERATE].append(_throughput(generate, prompts, 1))
        for clients in args.clients:
            for name, command in commands.items():
                with running_server(command) as port:
                    ask = partial(complete, port, args.max_new_tokens)
                    ask(greeting)
                    runs[_throughput_row(clients)][name].append(_throughput(ask, prompts, clients))
                    if clients == args.clients[0]:
                        runs[UNCACHED_ROW][name].append(_first_token_ms(port, system_prompt + questions[0]))
                        runs[CACHED_ROW][name].append(_first_token_ms(port, system_prompt + questions[-1]))
    return runs


def _measure_in_turns(args: Namespace, model: Any, conversations: list[Messages], command: list[str]) -> Speeds:
    def generate(messages: Messages) -> int:
        return _generate(model, args.max_new_tokens, args.compile, prompt_ids(model.default_tokenizer(), messages))

    forget_answers(model, args.compile)
    with running_server(command) as port:
        return speeds_in_turns(generate, port, conversations, args.max_new_tokens)


def _our_command(args: Namespace, loading: dict[str, Any]) -> list[str]:
    settings = {
        "model": args.model,
        **loading,
        "max_running": max(args.clients),
        "max_new_tokens": args.max_new_tokens,
        "compile": args.compile,
        "no_compile": args.compile is False,
    }
    command = [sys.executable, "-m", "diffusion_lfm", "serve"]
    for name, value in settings.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            command.append(flag)
        elif value is not None and value is not False:
            command.append(f"{flag}={value}")
    return command


def _llama_commands(args: Namespace, context: int, threads: int) -> dict[str, list[str]]:
    """Return llama-server with and without flash attention, since on a CPU each wins at something."""
    parallel = max(args.clients)
    flags = ["--model", args.gguf, "--parallel", parallel, "--ctx-size", parallel * context, "--threads", threads]
    command = [str(args.llama_server.resolve()), *map(str, flags), "--flash-attn"]
    return {LLAMA_SERVER: [*command, "on"], f"{LLAMA_SERVER}, no flash attention": [*command, "off"]}


def _generate(model: Any, max_new_tokens: int, compiled: bool | None, prompt: list[int]) -> int:
    (answer,), _ = answer_batch(model, [prompt], method="speculative", max_new_tokens=max_new_tokens, compile=compiled)
    return len(answer)


def _throughput(answer: Callable[[list[int]], int], prompts: list[list[int]], clients: int) -> float:
    """Return the tokens a second of all clients together, when each asks again as soon as it has its answer."""
    with ThreadPoolExecutor(clients) as pool:
        started = time.perf_counter()
        tokens = sum(pool.map(answer, prompts))
        return tokens / (time.perf_counter() - started)


def _first_token_ms(port: int, prompt: list[int]) -> float:
    started = time.perf_counter()
    complete(port, 1, prompt)
    return 1000 * (time.perf_counter() - started)


def _throughput_row(clients: int) -> str:
    return "Tokens/s, 1 client" if clients == 1 else f"Tokens/s, {clients} clients"


def _summary(values: list[float] | None) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})" if values else ""


def _turns_table(repeats: list[Speeds]) -> str:
    rows = [
        {
            "One client, taking turns": name,
            "Tokens/s": _summary([speeds[name] for speeds in repeats]),
            "% of generate()": _summary([100 * speeds[name] / speeds[GENERATE] for speeds in repeats]),
        }
        for name in repeats[0]
    ]
    return markdown(rows)


def _table(runs: Measurements, contenders: list[str]) -> str:
    latency_rows = [UNCACHED_ROW, CACHED_ROW]
    throughput_rows = [title for title in runs if title not in latency_rows]
    rows = []
    for title in throughput_rows + latency_rows:
        cells = {name: _summary(runs[title].get(name)) for name in contenders}
        rows.append({"Median (range)": title, **cells})
    return markdown(rows)
