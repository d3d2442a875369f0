"""Arithmetic on a report. A report has an entry for each contender, and an entry has a run for each case."""

from typing import Any

from .suites import NO_FLASH_ATTENTION

Entry = dict[str, Any]
Runs = list[dict[str, Any]]


def total(runs: Runs, name: str) -> float:
    return sum(run[name] for run in runs)


def ratio(runs: Runs, numerator: str, denominator: str) -> float:
    return total(runs, numerator) / max(total(runs, denominator), 1e-9)


def speed(runs: Runs) -> float:
    """Return tokens a second."""
    return ratio(runs, "tokens", "seconds")


def baselines(entries: list[Entry]) -> list[Runs]:
    """Return the first contender's runs, and those of its twin without flash attention. The faster one counts."""
    first = entries[0]["spec"]
    return [entry["runs"] for entry in entries if entry["spec"] in (first, first + NO_FLASH_ATTENTION)]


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
            "passes": run["passes"] - 1,
            "bytes_read": run["bytes_read"] * (1 - 1 / run["passes"]),
        }
        for run in runs
    ]
