"""A report as Markdown tables."""

from typing import Any

from .figures import Entry, Runs, baselines, decoding, is_llama_cpp, prefill, ratio, speed, total

Row = dict[str, str]
"""A table's row, as the text under each column's name."""


def tables(report: dict[str, Any]) -> str:
    """Return the tables of a timed suite: overall, by category, by phase, and of memory."""
    entries = report["contenders"]
    bandwidth = report["bandwidth"]
    rivals = baselines(entries)
    sections = [markdown([_overall_row(entry, rivals, bandwidth) for entry in entries])]
    if len(_categories(entries[0]["runs"])) > 1:
        sections.append(markdown([_category_row(entry, rivals) for entry in entries]))
    phased = [entry for entry in entries if _has_phases(entry)]
    if phased:
        sections += _phase_tables(phased, bandwidth, by_category=len(report.get("prompt_lengths", ())) > 1)
    sections.append(markdown([_memory_row(entry, entries[0]) for entry in entries]))
    sections.append(
        f"The machine reads {bandwidth / 1e9:.1f} GB/s at best, "
        f"and {report['mean_bandwidth'] / 1e9:.1f} on average between the cases.\n"
    )
    sections += [f"Refused: {reason}\n" for reason in report["refused"]]
    return "\n".join(sections)


def fidelity_table(report: dict[str, Any]) -> str:
    """Return the table of the fidelity suite, in which each of ours is divided by the last llama.cpp before it."""
    rows = []
    rival_kl = rival_megabytes = 0.0
    first_rival = next(filter(is_llama_cpp, report["contenders"]), None)
    for entry in report["contenders"]:
        runs = entry["runs"]
        kl = ratio(runs, "kl", "tokens")
        megabytes = entry["weight_bytes"] / 1e6
        is_rival = is_llama_cpp(entry)
        rows.append(
            {
                "Contender": _name(entry),
                "Mean KL": _against(kl, None if is_rival else rival_kl, ".5f"),
                "Same top token": f"{ratio(runs, 'same_top', 'tokens'):.1%}",
                "Weights, MB": _against(megabytes, None if is_rival else rival_megabytes, ".1f"),
            }
        )
        if first_rival and "kl_from_rival" in runs[0]:
            rows[-1][f"KL from {_name(first_rival)}"] = f"{ratio(runs, 'kl_from_rival', 'tokens'):.5f}"
        if is_rival:
            rival_kl = kl
            rival_megabytes = megabytes
    return markdown(rows) + f"\nOver {total(runs, 'tokens')} tokens of {len(runs)} answers.\n"


def markdown(rows: list[Row]) -> str:
    """Return a table of these rows. A column that is empty throughout is left out."""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    alignments = ["---"] + ["---:"] * (len(columns) - 1)
    lines = [columns, alignments]
    lines += [[row[column] for column in columns] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _name(entry: Entry) -> str:
    return f"`{entry['spec']}`"


def _against(value: float, baseline: float | None, style: str) -> str:
    """Format a value, with its ratio to the baseline if there is one."""
    return f"{value:{style}} ({value / baseline:.2f}x)" if baseline else f"{value:{style}}"


def _blank_unless(known: bool, columns: Row) -> Row:
    return columns if known else dict.fromkeys(columns, "")


def _mean_milliseconds(runs: Runs, name: str) -> str:
    return f"{1000 * total(runs, name) / len(runs):.0f} ms"


def _overall_row(entry: Entry, rivals: list[Runs], bandwidth: float) -> Row:
    runs = entry["runs"]
    baseline = max(rivals, key=speed)
    answers = total(runs, "answers")
    row = {
        "Contender": _name(entry),
        "Tokens/s": f"{speed(runs):.1f}",
        "Speed": f"{speed(runs) / speed(baseline):.2f}x",
        "Time": f"{total(runs, 'seconds') / total(baseline, 'seconds'):.2f}x",
        "First token": _mean_milliseconds(runs, "first_token"),
    }
    if "tower" in runs[0]:
        row["Vision encoder"] = _mean_milliseconds(runs, "tower")
        row["Prompt"] = _mean_milliseconds(prefill(runs), "seconds")
    pass_columns = {
        "Tokens/pass": f"{ratio(runs, 'tokens', 'passes'):.2f}",
        "Denoising passes": f"{total(runs, 'denoising') / len(runs):.0f}",
        "Bandwidth": f"{ratio(runs, 'bytes_read', 'seconds') / bandwidth:.0%}",
    }
    row |= _blank_unless(total(runs, "passes") > 0, pass_columns)
    row["Same text"] = f"{total(runs, 'same')}/{answers}"
    if "logprob" in runs[0]:
        row["Log-probability"] = f"{ratio(runs, 'logprob', 'tokens'):.3f}"
        row["Healthy"] = f"{ratio(runs, 'healthy', 'answers'):.0%}"
    if "valid" in runs[0]:
        row["Mean length"] = f"{ratio(runs, 'tokens', 'answers'):.0f}"
        for count in ("finished", "valid", "steered"):
            row[count.capitalize()] = f"{total(runs, count)}/{answers}"
    return row


def _categories(runs: Runs) -> dict[str, Runs]:
    groups: dict[str, Runs] = {}
    for run in runs:
        groups.setdefault(run["category"], []).append(run)
    return groups


def _category_row(entry: Entry, rivals: list[Runs]) -> Row:
    row = {"Tokens/s (speed, tokens/pass)": _name(entry)}
    for category, runs in _categories(entry["runs"]).items():
        baseline = max(speed(_categories(rival)[category]) for rival in rivals)
        per_pass = f", {ratio(runs, 'tokens', 'passes'):.2f}" if total(runs, "passes") else ""
        row[category] = f"{speed(runs):.1f} ({speed(runs) / baseline:.2f}x{per_pass})"
    return row


def _has_phases(entry: Entry) -> bool:
    """Whether the contender's first token comes straight from reading the prompt, which tells the phases apart."""
    spec = entry["spec"]
    holds_tokens_back = spec.startswith(("steps", "threshold", "rollouts")) or "best_of=" in spec
    has_schema = "valid" in entry["runs"][0]
    return not holds_tokens_back and not has_schema


def _phase_tables(entries: list[Entry], bandwidth: float, by_category: bool) -> list[str]:
    """Return one table of all runs, or a table for each category under its name."""
    if not by_category:
        return [markdown([_phase_row(entry, baselines(entries), bandwidth) for entry in entries])]
    sections = []
    for category in _categories(entries[0]["runs"]):
        narrowed = [entry | {"runs": _categories(entry["runs"])[category]} for entry in entries]
        sections += [f"{category}:\n", *_phase_tables(narrowed, bandwidth, by_category=False)]
    return sections


def _phase_row(entry: Entry, rivals: list[Runs], bandwidth: float) -> Row:
    prefill_baseline = max(speed(prefill(rival)) for rival in rivals)
    decoding_baseline = max(speed(decoding(rival)) for rival in rivals)
    rounds = decoding(entry["runs"])
    share_in_c = ratio(rounds, "seconds_in_c", "seconds")
    speed_column = {"Decoding tokens/s": _against(speed(rounds), decoding_baseline, ".1f")}
    round_columns = {
        "Round": f"{1000 * ratio(rounds, 'seconds', 'passes'):.2f} ms",
        "Outside C": f"{1 - share_in_c:.1%}" if share_in_c else "",
        "Decoding bandwidth": f"{ratio(rounds, 'bytes_read', 'seconds') / bandwidth:.0%}",
    }
    return {
        "Contender": _name(entry),
        "Prompt tokens/s": _against(speed(prefill(entry["runs"])), prefill_baseline, ".1f"),
        **_blank_unless(total(rounds, "tokens") > 0, speed_column),
        **_blank_unless(total(rounds, "passes") > 0, round_columns),
    }


def _usage(entry: Entry, stage: str, since: str | None = None) -> str:
    """Format the time and the peak memory at a stage of the start, counted from the stage `since` if one is given."""
    if f"{stage}_seconds" not in entry:
        return ""
    seconds = entry[f"{stage}_seconds"]
    peak_bytes = entry[f"{stage}_peak_bytes"]
    if since:
        seconds -= entry[f"{since}_seconds"]
        peak_bytes -= entry[f"{since}_peak_bytes"]
    return f"{seconds:.1f} s, {peak_bytes / 1e9:.2f} GB"


def _memory_row(entry: Entry, baseline: Entry) -> Row:
    megabytes = entry["weight_bytes"] / 1e6
    return {
        "Contender": _name(entry),
        "Weights, MB": _against(megabytes, baseline["weight_bytes"] / 1e6, ".1f") if megabytes else "",
        "Start-up": _usage(entry, "startup"),
        "Beyond imports": _usage(entry, "startup", since="import"),
        "First start, beyond imports": _usage(entry, "first_startup", since="first_import"),
        "Peak": f"{entry['peak_bytes'] / 1e9:.2f} GB" if entry["peak_bytes"] else "",
    }
