"""A run's tables and chart, from its JSON."""

from html import escape
from typing import Any

from .suites import UNFUSED

Runs = list[dict[str, Any]]


def _total(runs: Runs, name: str) -> float:
    return sum(run[name] for run in runs)


def _ratio(runs: Runs, top: str, bottom: str) -> float:
    return _total(runs, top) / max(_total(runs, bottom), 1e-9)


def _markdown(rows: list[dict[str, str]]) -> str:
    """A column that is empty throughout is left out."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [names, ["---", *["---:"] * (len(names) - 1)], *([row[name] for name in names] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _baselines(entries: list[dict[str, Any]]) -> list[Runs]:
    """The first contender's runs, and if it is llama.cpp, those with its other attention. The faster one counts."""
    return [entry["runs"] for entry in entries if entry["spec"] in (entries[0]["spec"], entries[0]["spec"] + UNFUSED)]


def _speed(runs: Runs) -> float:
    return _ratio(runs, "tokens", "seconds")


def _reading(runs: Runs) -> Runs:
    """What came before each first token, and after the vision tower."""
    return [{"tokens": run["prompt_tokens"], "seconds": run["first_token"] - run.get("tower", 0)} for run in runs]


def _before_the_first_token(runs: Runs) -> dict[str, str]:
    if "tower" not in runs[0]:
        return {}
    parts = {"Tower": _total(runs, "tower"), "Prompt": _total(_reading(runs), "seconds")}
    return {name: f"{1000 * seconds / len(runs):.0f} ms" for name, seconds in parts.items()}


def _overall(entry: dict[str, Any], baselines: list[Runs], bandwidth: float) -> dict[str, str]:
    runs, baseline = entry["runs"], max(baselines, key=_speed)
    speed, answers = _speed(runs), _total(runs, "answers")
    row = {
        "Contender": f"`{entry['spec']}`",
        "Tokens/s": f"{speed:.1f}",
        "Speed": f"{speed / _speed(baseline):.2f}x",
        "Time": f"{_total(runs, 'seconds') / _total(baseline, 'seconds'):.2f}x",
        "First token": f"{1000 * _total(runs, 'first_token') / len(runs):.0f} ms",
        **_before_the_first_token(runs),
        "Tokens/pass": f"{_ratio(runs, 'tokens', 'passes'):.2f}",
        "Denoising passes": f"{_total(runs, 'denoising') / len(runs):.0f}",
        "Bandwidth": f"{_ratio(runs, 'bytes_read', 'seconds') / bandwidth:.0%}",
        "Same text": f"{_total(runs, 'same')}/{answers}",
    }
    if "logprob" in runs[0]:
        row["Log-probability"] = f"{_ratio(runs, 'logprob', 'tokens'):.3f}"
        row["Healthy"] = f"{_ratio(runs, 'healthy', 'answers'):.0%}"
    if "valid" in runs[0]:
        row["Mean length"] = f"{_ratio(runs, 'tokens', 'answers'):.0f}"
        row |= {name.capitalize(): f"{_total(runs, name)}/{answers}" for name in ("finished", "valid", "steered")}
    return row


def _by_category(entry: dict[str, Any], baselines: list[Runs]) -> dict[str, str]:
    row = {"Tokens/s (speed, tokens/pass)": f"`{entry['spec']}`"}
    for category in dict.fromkeys(run["category"] for run in entry["runs"]):
        runs, *others = ([run for run in one if run["category"] == category] for one in (entry["runs"], *baselines))
        speed, best = _speed(runs), max(map(_speed, others))
        row[category] = f"{speed:.1f} ({speed / best:.2f}x, {_ratio(runs, 'tokens', 'passes'):.2f})"
    return row


def _has_phases(entry: dict[str, Any]) -> bool:
    """Whether its first token comes straight from reading the prompt."""
    delayed = entry["spec"].startswith(("steps", "threshold", "rollouts")) or "best_of=" in entry["spec"]
    return not delayed and "valid" not in entry["runs"][0]


def _decoding(runs: Runs) -> Runs:
    """What followed each first token."""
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


def _against(value: float, baseline: float, style: str) -> str:
    return f"{value:{style}} ({value / baseline:.2f}x)" if baseline else f"{value:{style}}"


def _phases(entry: dict[str, Any], baselines: list[Runs], bandwidth: float) -> dict[str, str]:
    reading, *others = (_speed(_reading(runs)) for runs in (entry["runs"], *baselines))
    row = {"Contender": f"`{entry['spec']}`", "Prompt tokens/s": _against(reading, max(others), ".1f")}
    later = _decoding(entry["runs"])
    figures = {
        "Decoding tokens/s": _against(_speed(later), max(_speed(_decoding(runs)) for runs in baselines), ".1f"),
        "Round": f"{1000 * _ratio(later, 'seconds', 'passes'):.2f} ms",
        "Outside C": f"{1 - in_c:.1%}" if (in_c := _ratio(later, "seconds_in_c", "seconds")) else "",
        "Decoding bandwidth": f"{_ratio(later, 'bytes_read', 'seconds') / bandwidth:.0%}",
    }
    return row | (figures if _total(later, "passes") else dict.fromkeys(figures, ""))


def _usage(entry: dict[str, Any], stage: str, beyond: str | None = None) -> str:
    if f"{stage}_seconds" not in entry:
        return ""
    seconds, size = (
        entry[f"{stage}_{name}"] - (entry[f"{beyond}_{name}"] if beyond else 0) for name in ("seconds", "peak_bytes")
    )
    return f"{seconds:.1f} s, {size / 1e9:.2f} GB"


def _memory(entry: dict[str, Any], baseline: dict[str, Any]) -> dict[str, str]:
    return {
        "Contender": f"`{entry['spec']}`",
        "Weights, MB": _against(entry["weight_bytes"] / 1e6, baseline["weight_bytes"] / 1e6, ".1f"),
        "Start-up": _usage(entry, "startup"),
        "Beyond imports": _usage(entry, "startup", beyond="import"),
        "First start, beyond imports": _usage(entry, "first_startup", beyond="first_import"),
        "Peak": f"{entry['peak_bytes'] / 1e9:.2f} GB" if entry["peak_bytes"] else "",
    }


def tables(report: dict[str, Any]) -> str:
    entries, bandwidth = report["contenders"], report["bandwidth"]
    baselines, phased = _baselines(entries), list(filter(_has_phases, entries))
    several = len({run["category"] for run in baselines[0]}) > 1
    found = [
        [_overall(entry, baselines, bandwidth) for entry in entries],
        [_by_category(entry, baselines) for entry in entries if several],
        [_phases(entry, _baselines(phased), bandwidth) for entry in phased],
        [_memory(entry, entries[0]) for entry in entries],
    ]
    rates = f"{bandwidth / 1e9:.1f} GB/s at best, and {report['mean_bandwidth'] / 1e9:.1f} on average between the cases"
    notes = [f"The machine reads {rates}.", *(f"Refused: {why}" for why in report["refused"])]
    return "\n".join([*(_markdown(rows) for rows in found if rows), *(f"{note}\n" for note in notes)])


def fidelity_table(report: dict[str, Any]) -> str:
    """Each of ours is divided by the last llama.cpp before it."""
    rows, rival = [], (0.0, 0.0)
    for entry in report["contenders"]:
        runs, is_rival = entry["runs"], entry["spec"].startswith("llama.cpp")
        kl, size = _ratio(runs, "kl", "tokens"), entry["weight_bytes"] / 1e6
        rival = (kl, size) if is_rival else rival
        rows.append(
            {
                "Contender": f"`{entry['spec']}`",
                "Mean KL": _against(kl, 0 if is_rival else rival[0], ".5f"),
                "Same top token": f"{_ratio(runs, 'same_top', 'tokens'):.1%}",
                "Weights, MB": _against(size, 0 if is_rival else rival[1], ".1f"),
            }
        )
    return _markdown(rows) + f"\nOver {_total(runs, 'tokens')} tokens of {len(runs)} answers.\n"


def chart(report: dict[str, Any]) -> str:
    """An SVG bar chart of tokens per second."""
    speeds = {entry["spec"]: _speed(entry["runs"]) for entry in report["contenders"]}
    first, left = max(map(_speed, _baselines(report["contenders"]))), 30 + 8 * max(map(len, speeds))
    machine = report["machine"]
    title = f"Tokens per second, prefill included ({machine['device']}, {machine['threads']} threads)"
    parts = [f'<text x="16" y="26" font-weight="bold">{escape(title)}</text>']
    for i, (spec, speed) in enumerate(speeds.items()):
        y, length = 42 + 30 * i, 400 * speed / max(speeds.values())
        colour = "#9aa3ad" if spec.startswith(("transformers", "llama.cpp")) else "#2563eb"
        label = f"{speed:.{1 if speed < 100 else 0}f} ({speed / first:.1f}x)"
        parts += [
            f'<text x="{left - 10}" y="{y + 16}" text-anchor="end">{escape(spec.replace(",", ", "))}</text>',
            f'<rect x="{left}" y="{y}" width="{length:.0f}" height="22" rx="3" fill="{colour}"/>',
            f'<text x="{left + length + 8:.0f}" y="{y + 16}">{label}</text>',
        ]
    return svg(left + 500, 52 + 30 * len(speeds), "sans-serif", parts)


def svg(width: int, height: int, font: str, parts: list[str]) -> str:
    size = f'width="{width}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="{font}" font-size="14">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
