"""`diffusion-lfm bench`: from its arguments to the files of results."""

import gc
import tempfile
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...engine.files import write_bytes, write_json
from ...engine.hub.formats import FORMAT_VERSION
from .cases import forked_late, image_cases, prompt_cases, random_cases, schema_cases
from .contenders import RIVALS, Case, parse
from .fidelity import fidelity
from .judge import Judge
from .llamacpp import LlamaCpp, Settings
from .machine import ReadRates, describe
from .models import Loader, held_model, random_model, stored_model
from .report import chart, fidelity_table, tables
from .suites import SHAPES, SUITES
from .timing import Entrant, race
from .workers import load_contender


def benchmark(args: Namespace, loading: dict[str, Any], threads: int) -> str:
    """Writes the results into `args.output`, and returns the tables."""
    shapes, texts = args.shape or [None], []
    for shape in shapes:
        with tempfile.TemporaryDirectory() as folder:
            texts.append(f"{shape}\n\n" * (len(shapes) > 1) + _one_model(args, shape, loading, threads, Path(folder)))
    return "\n".join(texts)


def _one_model(args: Namespace, shape: str | None, loading: dict[str, Any], threads: int, folder: Path) -> str:
    usual = "schemas" if args.schemas else "images" if args.images else SHAPES[shape].suite if shape else "speed"
    suite = args.suite or usual
    if suite == "fidelity" and args.schemas:
        raise ValueError("The fidelity suite reads free answers. Give --prompts in place of --schemas.")
    loading = dict(loading)
    shared = {
        "compile": None if args.compile is None else str(args.compile).lower(),
        "quantize": loading.pop("quantize", None),
    }
    specs = [_completed(spec, shared) for spec in args.contender or SUITES[suite]]
    if args.images and (suite in ("fidelity", "quality") or any(spec.startswith("llama.cpp") for spec in specs)):
        raise ValueError("--images times transformers and our methods. Leave out llama.cpp, fidelity and quality.")
    load = _loader(args, shape, loading, specs, folder)
    model = load(None)
    cases, refused = _cases(args, shape, model, specs)
    name, report = (
        shape or suite,
        {
            "format_version": FORMAT_VERSION,
            "backbone": shape or model.config.base_model_name_or_path,
            "machine": describe(model, threads),
        },
    )
    if suite == "fidelity":
        report["contenders"] = fidelity(model, load, specs, cases, folder, threads)
        return _save(args.output, name, report, fidelity_table(report))

    entrants, device = _entrants(model, load, specs, cases, folder, threads, stored=not shape), model.device
    del model  # a stored one is not needed while the workers hold their own
    rates = ReadRates(device)
    for group in [[one] for one in entrants] if shape and SHAPES[shape].apart else [entrants]:
        gc.collect()
        race(group, cases, threads, rates.sample)
        if shape:
            load(None).runtime.reset()  # frees the packed weights
    report |= {**rates.finish(), "refused": refused}
    judge, baseline = Judge(load(None), scores=suite == "quality"), entrants[0].results
    report["contenders"] = [
        {
            "spec": one.spec,
            "weight_bytes": one.results[0].weight_bytes,
            **one.usage,
            "runs": list(map(judge, cases, one.results, baseline)),
        }
        for one in entrants
    ]
    write_bytes(args.output / f"{name}.svg", chart(report).encode())
    return _save(args.output, name, report, tables(report))


def _completed(spec: str, shared: dict[str, str | None]) -> str:
    """Checked, and if it is one of ours, with the `shared` options that it does not set itself."""
    name, options = parse(spec)
    if name == "llama.cpp":
        Settings.of(options)
    added = [f"{key}={value}" for key, value in shared.items() if value and key not in options]
    return spec if name in RIVALS else ",".join([spec, *added])


def _loader(args: Namespace, shape: str | None, loading: dict[str, Any], specs: list[str], folder: Path) -> Loader:
    if not shape:
        return partial(stored_model, args.model, loading, not (args.prompts or args.schemas or args.images))
    drafts = any(spec.startswith("speculative") for spec in specs)
    dtype = torch.bfloat16 if args.dtype == "auto" else getattr(torch, args.dtype)
    device = torch.device("cpu" if loading["device_map"] is None else loading["device_map"])
    wanted = SHAPES[shape] if drafts else replace(SHAPES[shape], drafter=None)
    return partial(held_model, random_model(wanted, dtype, device, folder))


def _cases(args: Namespace, shape: str | None, model: Any, specs: list[str]) -> tuple[list[Case], list[str]]:
    limit = args.max_new_tokens or (SHAPES[shape].new_tokens if shape else 256 if args.schemas else 128)
    if args.prompts:
        return prompt_cases(args.prompts, model.default_tokenizer(), args.every, args.batch_size, limit), []
    if args.images:
        return image_cases(args.images[:: args.every], model, limit), []
    if not args.schemas:
        return random_cases(model, args.repeats, args.prompt_tokens, args.batch_size, limit), []
    cases, refused = schema_cases(args.schemas, model.default_tokenizer(), args.every, limit)
    if not cases:
        raise ValueError(f"{args.schemas} has no usable schema. {' '.join(refused[:1])}")
    return forked_late(cases, model) if any(spec.startswith("rollouts") for spec in specs) else cases, refused


def _entrants(
    model: Any, load: Loader, specs: list[str], cases: list[Case], folder: Path, threads: int, stored: bool
) -> list[Entrant]:
    entrants, cached = [], set()
    for spec in specs:
        name, options = parse(spec)
        entrant = Entrant(spec, partial(load_contender, load, spec), isolated=stored)
        entrant.records = bool(options.get("compile")) and model.device.type == "cuda"
        if name == "llama.cpp":
            entrant = Entrant(spec, LlamaCpp.builder(model, Settings.of(options), cases, folder, threads), True)
        elif name != "transformers" and stored:
            backend = tuple(options.get(key) for key in ("quantize", "compile", "use_cache"))
            entrant.caches = backend not in cached
            cached.add(backend)
        entrants.append(entrant)
    return entrants


def _save(folder: Path, name: str, report: dict[str, Any], text: str) -> str:
    write_json(folder / f"{name}.json", report)
    write_bytes(folder / f"{name}.md", text.encode())
    return text
