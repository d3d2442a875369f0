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
from .cases import image_cases, prompt_cases, random_cases, rollout_cases, sampled_cases, schema_cases
from .chart import chart
from .contenders import RIVALS, Case, longest_text, parse
from .fidelity import fidelity
from .judge import Judge
from .llamacpp import LlamaCpp, Settings
from .machine import ReadRates, describe
from .models import Loader, held_model, random_model, source_file, stored_model
from .report import fidelity_table, tables
from .rival_server import RivalCommand, RivalServer
from .shape_files import write_shape
from .shapes import SHAPES
from .suites import GGUF_SUITES, SUITES
from .timing import Entrant, race
from .workers import load_contender

NEW_TOKENS = 128
NEW_TOKENS_UNDER_SCHEMA = 256
RIVAL_SPARE_CONTEXT = 256
"""A server stops short of its context's end, and its drafts need room too."""


def benchmark(args: Namespace, loading: dict[str, Any], threads: int) -> str:
    """Write the results into `args.output`, and return the tables. `loading` has from_pretrained's options."""
    if args.write_gguf:
        return _write_shapes(args.shape, args.write_gguf, args.output)
    shape_names = args.shape or [None]
    sections = []
    for shape_name in shape_names:
        with tempfile.TemporaryDirectory() as scratch:
            text = _Benchmark(args, shape_name, loading, threads, Path(scratch)).run()
        sections.append(f"{shape_name}\n\n{text}" if len(shape_names) > 1 else text)
    return "\n".join(sections)


def _write_shapes(shape_names: list[str] | None, kind: str, folder: Path) -> str:
    if not shape_names:
        raise ValueError("--write-gguf writes random weights. Give --shape.")
    files = {name: folder / f"{name}-{kind}.gguf" for name in shape_names}
    for name, file in files.items():
        write_shape(SHAPES[name], kind, file)
    return "\n".join(map(str, files.values()))


class _Benchmark:
    """One suite on one model: a stored one, or random weights in the shape of that name."""

    def __init__(
        self, args: Namespace, shape_name: str | None, loading: dict[str, Any], threads: int, scratch: Path
    ) -> None:
        self.args = args
        self.shape_name = shape_name
        self.shape = SHAPES[shape_name] if shape_name else None
        self.threads = threads
        self.scratch = scratch
        self.suite = args.suite or self._default_suite()
        self.name = shape_name or self.suite

        loading = dict(loading)
        self.quantize = loading.pop("quantize", None)
        self.specs = self._specs(SUITES)
        self.rivals = [RivalCommand.parse(text) for text in args.rival]
        self._check_inputs()
        self.load = self._loader(loading)

    def run(self) -> str:
        model = self.load()
        if source_file(model):
            self.specs = self._specs(SUITES | GGUF_SUITES)
        cases, refusals = self._cases(model)
        cases += sampled_cases(cases, self.args.sampled)
        report = {
            "format_version": FORMAT_VERSION,
            "backbone": self.shape_name or model.config.base_model_name_or_path,
            "machine": describe(model, self.threads),
        }
        if self.shape or self.args.random_prompts:
            report["prompt_lengths"] = self.args.prompt_tokens
        if self.suite == "fidelity":
            report["contenders"] = fidelity(model, self.load, self.specs, cases, self.scratch, self.threads)
            return self._save(report, fidelity_table(report))

        entrants = self._rival_entrants(cases) + self._entrants(model, cases)
        device = model.device
        del model  # The workers load their own copies of a stored model.
        report |= self._race(entrants, cases, device)
        report["refused"] = refusals
        report["contenders"] = self._judge(entrants, cases)
        write_bytes(self.args.output / f"{self.name}.svg", chart(report).encode())
        return self._save(report, tables(report))

    def _default_suite(self) -> str:
        if self.args.schemas:
            return "schemas"
        if self.args.images:
            return "images"
        return self.shape.suite if self.shape else "speed"

    def _specs(self, suites: dict[str, list[str]]) -> list[str]:
        specs = self.args.contender or suites[self.suite]
        return [_with_flags(spec, self.args.compile, self.quantize) for spec in specs]

    def _has(self, contender: str) -> bool:
        return any(parse(spec)[0] == contender for spec in self.specs)

    def _check_inputs(self) -> None:
        if self.args.schemas and self.suite == "fidelity":
            raise ValueError("The fidelity suite reads free answers. Give --prompts in place of --schemas.")
        if self.args.images and (self.suite in ("fidelity", "quality") or self._has("llama.cpp")):
            raise ValueError("--images times transformers and our methods. Leave out llama.cpp, fidelity and quality.")
        if self.shape and any("drafter" in parse(spec)[1] for spec in self.specs):
            raise ValueError("A --shape brings its own drafter. Leave drafter= out of the contenders.")
        is_timed_text = (self.args.prompts or self.args.random_prompts) and self.suite not in ("fidelity", "quality")
        if self.rivals and not is_timed_text:
            raise ValueError("--rival is timed on --prompts or --random-prompts, outside fidelity and quality.")

    def _loader(self, loading: dict[str, Any]) -> Loader:
        args = self.args
        if not self.shape:
            return partial(stored_model, args.model, loading, args.random_prompts)
        shape = self.shape if self._has("speculative") else replace(self.shape, drafter=None)
        dtype = torch.bfloat16 if args.dtype == "auto" else getattr(torch, args.dtype)
        device = torch.device("cpu" if loading["device_map"] is None else loading["device_map"])
        return partial(held_model, random_model(shape, dtype, device, self.scratch))

    def _max_new_tokens(self) -> int:
        if self.args.max_new_tokens:
            return self.args.max_new_tokens
        if self.shape:
            return self.shape.new_tokens
        return NEW_TOKENS_UNDER_SCHEMA if self.args.schemas else NEW_TOKENS

    def _cases(self, model: Any) -> tuple[list[Case], list[str]]:
        """Return the cases, and the reason for each schema that is refused."""
        args = self.args
        new_tokens = self._max_new_tokens()
        if args.prompts:
            return prompt_cases(args.prompts, model.default_tokenizer(), args.every, args.batch_size, new_tokens), []
        if args.images:
            return image_cases(args.images[:: args.every], model, new_tokens), []
        if not args.schemas:
            return random_cases(model, args.repeats, args.prompt_tokens, args.batch_size, new_tokens), []
        cases, refusals = schema_cases(args.schemas, model.default_tokenizer(), args.every, new_tokens)
        if not cases:
            raise ValueError(f"{args.schemas} has no usable schema. {' '.join(refusals[:1])}")
        if self._has("rollouts"):
            cases = rollout_cases(cases, model)
        return cases, refusals

    def _rival_entrants(self, cases: list[Case]) -> list[Entrant]:
        context_size = longest_text(cases) + RIVAL_SPARE_CONTEXT
        entrants = []
        for rival in self.rivals:
            start = partial(RivalServer, rival, context_size, self.threads, endless=self.args.random_prompts)
            entrants.append(Entrant(rival.name, start, isolated=False, command=rival.words))
        return entrants

    def _entrants(self, model: Any, cases: list[Case]) -> list[Entrant]:
        is_stored = self.shape is None
        entrants = []
        started_backends = set()
        for spec in self.specs:
            name, options = parse(spec)
            if name == "llama.cpp":
                build = LlamaCpp.builder(model, Settings.of(options), cases, self.scratch, self.threads)
                entrants.append(Entrant(spec, build, isolated=True))
                continue
            entrant = Entrant(spec, partial(load_contender, self.load, spec), isolated=is_stored)
            entrant.captures_graphs = bool(options.get("compile")) and model.device.type == "cuda"
            if name not in RIVALS and is_stored:
                # Only the first contender on each backend has a first start.
                backend = tuple(options.get(key) for key in ("quantize", "compile", "use_cache"))
                entrant.fills_disk_cache = backend not in started_backends
                started_backends.add(backend)
            entrants.append(entrant)
        return entrants

    def _race(self, entrants: list[Entrant], cases: list[Case], device: torch.device) -> dict[str, float]:
        """Time the entrants, and return the rates at which the machine read memory meanwhile."""
        rates = ReadRates(device)
        heats = [[entrant] for entrant in entrants] if self.shape and self.shape.apart else [entrants]
        for heat in heats:
            gc.collect()
            race(heat, cases, self.threads, rates.sample)
            if self.shape:
                self.load().runtime.reset()  # This frees the packed weights.
        return rates.finish()

    def _judge(self, entrants: list[Entrant], cases: list[Case]) -> list[dict[str, Any]]:
        judge = Judge(self.load(), with_logprobs=self.suite == "quality")
        baseline = entrants[0].results
        entries = []
        for entrant in entrants:
            entry = {"spec": entrant.spec, "weight_bytes": entrant.results[0].weight_bytes, **entrant.usage}
            if entrant.command:
                entry["command"] = entrant.command
            entry["runs"] = list(map(judge, cases, entrant.results, baseline))
            entries.append(entry)
        return entries

    def _save(self, report: dict[str, Any], text: str) -> str:
        write_json(self.args.output / f"{self.name}.json", report)
        write_bytes(self.args.output / f"{self.name}.md", text.encode())
        return text


def _with_flags(spec: str, compiled: bool | None, quantize: str | None) -> str:
    """Check a spec. To one of ours, add the command's --compile and --quantize, unless it sets them itself."""
    name, options = parse(spec)
    if name == "llama.cpp":
        Settings.of(options)
    if name in RIVALS:
        return spec
    if compiled is not None and "compile" not in options:
        spec += f",compile={str(compiled).lower()}"
    if quantize and "quantize" not in options:
        spec += f",quantize={quantize}"
    return spec
