"""Arithmetic on a report. A report has an entry for each contender, and an entry has a run for each case."""

from itertools import takewhile
from typing import Any

Entry = dict[str, Any]
Runs = list[dict[str, Any]]


def total(runs: Runs, name: str) -> float:
    return sum(run[name] for run in runs)


def ratio(runs: Runs, numerator: str, denominator: str) -> float:
    return total(runs, numerator) / max(total(runs, denominator), 1e-9)


def speed(runs: Runs) -> float:
    """Return tokens a second."""
    return ratio(runs, "tokens", "seconds")


def is_llama_cpp(entry: Entry) -> bool:
    """Whether the contender is llama.cpp's library, or a server given by --rival."""
    return entry["spec"].startswith("llama.cpp") or "command" in entry


def baselines(entries: list[Entry]) -> list[Runs]:
    """Return the runs of the llama.cpps that lead the list, or else the first contender's. The fastest counts."""
    leading = list(takewhile(is_llama_cpp, entries)) or entries[:1]
    return [entry["runs"] for entry in leading]


def prefill(runs: Runs) -> Runs:
    """Return the part of each run that read the prompt: after the vision encoder, and before the first token."""
    return [{"tokens": run["prompt_tokens"], "seconds": run["first_token"] - run.get("tower", 0)} for run in runs]


def decoding(runs: Runs) -> Runs:
    """Return the part of each run that followed its first token."""
    return [
        {
            "tokens": run["tokens"] - run["answers"],
            "seconds": run["seconds"] - run["first_token"],
            "seconds_in_c": run.get("seconds_in_c", 0),
            "passes": max(run["passes"] - 1, 0),
            "bytes_read": run["bytes_read"] * (1 - 1 / max(run["passes"], 1)),
        }
        for run in runs
    ]
