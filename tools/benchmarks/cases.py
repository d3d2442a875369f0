"""What the benchmark runs: prompts from a file, schemas, images, or random prompts."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...engine.images import read_image
from ...engine.prompts.conversation import prompt_ids
from ...engine.prompts.images import check_sight, showing, with_images
from ...engine.structure.schemas import compile_schema, read_schema
from ..chat import answer_batch, user
from ..records import read_records
from ..text import read_text
from .contenders import Case

SCHEMA_PROMPT = "Give a realistic example of JSON for this schema:\n"
IMAGE_PROMPT = "Describe this image in detail."
CHAT_SAMPLING = {"temperature": 0.8, "top_p": 0.95}
"""How chat clients usually sample."""


def prompt_cases(file: Path, tokenizer: Any, every: int, batch_size: int, max_new_tokens: int) -> list[Case]:
    """Return a case for each batch of the file's prompts. Only a batch of one keeps its prompt's category."""
    records = read_records(file)[::every]
    cases = []
    for start in range(0, len(records), batch_size):
        batch = records[start : start + batch_size]
        category = batch[0].category if batch_size == 1 else "all"
        prompts = [prompt_ids(tokenizer, record.question) for record in batch]
        cases.append(Case(category, prompts, max_new_tokens))
    return cases


def sampled_cases(cases: list[Case], categories: list[str]) -> list[Case]:
    """Return the cases of these categories again, to be sampled, each with a seed of its own."""
    known = sorted({case.category for case in cases})
    for category in categories:
        if category not in known:
            raise ValueError(f"--sampled names {category!r}, and the prompts' categories are {', '.join(known)}.")
    return [
        replace(case, category=f"sampled {case.category}", sampling=CHAT_SAMPLING | {"seed": seed})
        for seed, case in enumerate(cases)
        if case.category in categories
    ]


def schema_cases(file: Path, tokenizer: Any, every: int, max_new_tokens: int) -> tuple[list[Case], list[str]]:
    """Return a case for each usable schema, and the reason for each that is refused."""
    lines = [line for line in read_text(file).split("\n") if line.strip()]
    cases = []
    refusals = []
    for line in lines[::every]:
        entry = json.loads(line)
        try:
            schema = read_schema(entry["schema"])
            compile_schema(schema)
        except ValueError as error:
            refusals.append(str(error))
            continue
        prompt = prompt_ids(tokenizer, user(SCHEMA_PROMPT + json.dumps(schema)))
        cases.append(Case(entry.get("category", "all"), [prompt], max_new_tokens, schema))
    return cases, refusals


def image_cases(files: list[Path], model: Any, max_new_tokens: int) -> list[Case]:
    check_sight(model)
    prompt = prompt_ids(model.default_tokenizer(), showing(user(IMAGE_PROMPT), 1))
    cases = []
    for file in files:
        ids, pixels = with_images(model, prompt, [read_image(file)])
        cases.append(Case("all", [ids], max_new_tokens, pixels=pixels))
    return cases


def rollout_cases(cases: list[Case], model: Any) -> list[Case]:
    """Keep the schema cases that can fork near their end, where rollouts share most of the text."""
    forked = [replace(case, fork_at=_late_key(case, model)) for case in cases]
    forked = [case for case in forked if case.fork_at is not None]
    if not forked:
        raise ValueError("No answer has a key in its last quarter to fork at. Give schemas with more properties.")
    return forked


def _late_key(case: Case, model: Any) -> str | None:
    """Return the first of the schema's properties that the greedy answer writes in its last quarter, if any."""
    (tokens,), output = answer_batch(model, case.prompts, json_schema=case.schema, max_new_tokens=case.max_new_tokens)
    if output.stats["steered"]:
        return None
    text = model.default_tokenizer().decode(tokens, skip_special_tokens=True)
    for key in (case.schema or {}).get("properties", ()):
        written = json.dumps(key) + ":"
        if written in text and text.index(written) + len(written) >= 0.75 * len(text):
            return key
    return None


def random_cases(model: Any, count: int, lengths: list[int], batch_size: int, max_new_tokens: int) -> list[Case]:
    """Return `count` cases of each length. If there are several lengths, each is a category."""
    context = model.limits.context
    if max(lengths) + max_new_tokens > (context or math.inf):
        raise ValueError(
            f"{max(lengths)} prompt tokens and {max_new_tokens} new ones exceed the backbone's context of {context}. "
            "Lower --prompt-tokens or --max-new-tokens."
        )
    generator = torch.Generator().manual_seed(0)
    cases = []
    for length in lengths:
        category = f"{length} tokens" if len(lengths) > 1 else "all"
        batches = torch.randint(1, model.limits.vocab_size, (count, batch_size, length), generator=generator)
        cases += [Case(category, prompts, max_new_tokens) for prompts in batches.tolist()]
    return cases
