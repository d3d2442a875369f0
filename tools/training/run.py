"""A whole training run: an estimate, the answers and their traces, the training, and a repository that loads."""

import hashlib
import time
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list

from ...configuration_diffusion_lfm import DiffusionLFMConfig
from ...engine.files import write_bytes
from ...engine.hub.checkpoint import WEIGHTS_NAME
from ...engine.hub.loading import Source
from ...engine.hub.shipped_adapters import profile_of
from ...engine.model.architecture import uniform_diffusion
from ...engine.model.backbone import Backbone
from ...engine.model.denoiser import Denoiser, DenoiserShape
from ...engine.model.vision import is_vision_model
from ...engine.runtime import Runtime
from ...modeling_diffusion_lfm import DiffusionLFMForCausalLM
from ..cells import RowSplitter, split_rows
from ..console import processes, tell, warn
from ..images import image_digests
from ..migrations import PromptFiles, open_training_run, training_records
from ..private import is_public, make_private_folder
from ..records import Record, read_records
from ..summary import describe_model
from ..workspace import WEIGHTS, Run, claim, digest, stored_run
from .budget import Budget
from .corpus import Corpus
from .estimate import EPOCHS, Estimate, estimate
from .example import Example
from .held_out import comparison, context_tokens_per_pass
from .output import Output, finished_recipe, recipe_of
from .recipe import Recipe
from .start import Saved, default_donor, find_donor, find_earlier, plan_shape, random_denoiser
from .traces import Tracer, Traces, traces_name
from .trainer import Trainer
from .transfer import transfer

WORK = "work"
CHECKPOINT = "checkpoint.safetensors"
MOST_EPOCHS = 2 * EPOCHS
"""Under a time budget, training ends early once each answer token has been trained on so many times."""
PLAN = 2
"""A run records this number, and keeps to its plan when it is resumed. Under plan 1, a denoiser is as wide as its
backbone by default, and a backbone that thinks does so in every answer."""


@dataclass(frozen=True)
class HeadStart:
    """The saved adapter that a run starts from. At most one of the two is set."""

    earlier: Saved | None = None  # for this backbone
    donor: Saved | None = None  # for another backbone

    def by_option(self) -> dict[str, Saved | None]:
        return {"init_from": self.earlier, "transfer_from": self.donor}


@torch.inference_mode(False)
def train(
    source: Source,
    output: Path,
    recipe: Recipe,
    files: list[Path],
    *,
    init_from: str | None = None,
    transfer_from: str | None = None,
    trace_dir: Path | None = None,
    save_seconds: float = 120,
    compiled: bool | None = None,
    **load_options: Any,
) -> dict[str, Any]:
    """Train an adapter into `output`, or resume the run that is there. Returns the recipe as it is recorded."""
    started = time.monotonic()
    if uniform_diffusion(source.config()):
        raise ValueError(
            "The backbone denoises whole blocks with a sampler of its own, so an adapter could not draft for it. "
            "Use it as it is, with --model."
        )
    work = output / WORK
    marker = stored_run(output, work)
    prompts = _read_prompts(files, source)
    run = open_training_run(marker, work, prompts) if marker else Run.new()
    plan = run.settings.get("plan", 1) if marker else PLAN
    settings: dict[str, Any] = asdict(recipe) | {"prompts": prompts.digest(prompts.records), "plan": plan}
    run.check_same(settings, output)

    fingerprint = source.fingerprint()
    head_start = _find_head_start(source, fingerprint, recipe, run, init_from, transfer_from)
    model, shape = _load_backbone(source, recipe, head_start, plan, load_options)
    quantize = load_options.get("quantize")
    settings[WEIGHTS] = f"{fingerprint} in {quantize}" if quantize else fingerprint
    for option, saved in head_start.by_option().items():
        settings[option] = digest(saved.weights.metadata) if saved else None
    if _has_private_inputs(files, source):
        make_private_folder(output)  # An adapter can repeat the text that it learnt from.
    claim(output, work, run, settings)
    write_bytes(work / ".gitignore", b"*\n", private=True)
    finished = finished_recipe(output)
    if finished is not None:
        warn(f"{output} is finished, and was left as it is. Delete its {WEIGHTS_NAME} to have it written again.")
        return finished

    tell(describe_model(model, compiled))
    tracer = Tracer(model.engine(compile=compiled), shape.layers)
    backbone = tracer.backend.backbone
    traces = Traces((trace_dir or work / "traces") / traces_name(settings[WEIGHTS], shape, backbone.config), tracer)
    records = training_records(run, prompts.records)
    corpus = Corpus(model, recipe, records, work, traces, compiled, run, limits_thinking=plan > 1)
    budget = Budget(recipe.minutes, work / "budget.json", started) if recipe.minutes else None
    examples = _collect_examples(corpus, shape, budget)

    answer_tokens = sum(len(example.answer) for example in examples)
    steps = max(MOST_EPOCHS * answer_tokens // recipe.batch_tokens, 1) if budget else recipe.steps
    denoiser = _first_denoiser(corpus, shape, examples, head_start).to(backbone.device, torch.float32)
    trainer = Trainer(denoiser, backbone, examples, traces, recipe, steps, budget, transferred=bool(head_start.donor))
    recorded = _recorded_recipe(recipe, shape, quantize, files, examples, head_start)
    return _train_and_save(trainer, Output(output, model.config, fingerprint, recorded), save_seconds)


def _read_prompts(files: list[Path], source: Source) -> PromptFiles:
    read = partial(_read_files, files, source)
    return PromptFiles(read(split_rows), read, _records_digest)


def _read_files(files: list[Path], source: Source, split: RowSplitter) -> list[Record]:
    records = []
    for file in files:
        in_file = read_records(file, split_rows=split)
        if is_vision_model(source.whole_config()):
            in_file = [record.with_images(file.parent) for record in in_file]
        records += in_file
    return records


def _records_digest(records: list[Record]) -> str:
    return digest([(record.messages, record.finished, *image_digests(record.images)) for record in records])


def _has_private_inputs(files: list[Path], source: Source) -> bool:
    """Whether some users of the machine can't read a file of prompts, or the weights of a backbone in a folder."""
    backbone = Path(source.name)
    weights = [backbone] if backbone.is_file() else backbone.glob("*.safetensors")
    return not all(map(is_public, [*files, *weights]))


def _find_head_start(
    source: Source, fingerprint: str, recipe: Recipe, run: Run, init_from: str | None, transfer_from: str | None
) -> HeadStart:
    began_without_donor = bool(run.settings) and not run.settings.get("transfer_from")
    if init_from:
        head_start = HeadStart(earlier=find_earlier(init_from, fingerprint))
    elif transfer_from:
        head_start = HeadStart(donor=find_donor(transfer_from, source))
    elif began_without_donor:
        head_start = HeadStart()
    else:
        head_start = HeadStart(donor=default_donor(source, recipe))
    if not head_start.donor and recipe.transfer_rate != Recipe.transfer_rate:
        warn("--transfer-rate has no effect, since this run is no transfer. To slow all weights, use --learning-rate.")
    return head_start


def _load_backbone(
    source: Source, recipe: Recipe, head_start: HeadStart, plan: int, load_options: dict[str, Any]
) -> tuple[DiffusionLFMForCausalLM, DenoiserShape]:
    """Return the denoiser's shape, and a frozen model with the adapter's config, whose passes give what it reads."""
    config = DiffusionLFMConfig(source.name, source.commit(), block_size=recipe.block_size, prefix_window=None)
    config.steps = max(1, recipe.block_size * 3 // 4)
    config.base_profile = profile_of(source)
    if plan == 1:
        recipe = replace(recipe, hidden_size=recipe.hidden_size or source.config().hidden_size)
    model = DiffusionLFMForCausalLM(config, source.model(**load_options), source=source).requires_grad_(False)
    if head_start.earlier:
        shape = head_start.earlier.denoiser(source.config()).shape
    else:
        shape = plan_shape(Backbone(model.backbone), recipe, head_start.donor)
    model.runtime = Runtime(shape.taps, source.name)
    model.config.denoiser = shape.facts()
    return model, shape


def _collect_examples(corpus: Corpus, shape: DenoiserShape, budget: Budget | None) -> list[Example]:
    # All processes take the main one's estimate, or each would plan other rounds.
    (cost,) = broadcast_object_list([estimate(corpus.model, corpus, shape)])
    _announce(cost, corpus, budget)
    return corpus.build(budget.rounds(cost, len(corpus)) if budget else [len(corpus)])


def _announce(cost: Estimate, corpus: Corpus, budget: Budget | None) -> None:
    """Tell the user what the run will take, and refuse it if the disk is too small."""
    if budget:
        examples = budget.examples(cost, len(corpus))
        training_seconds = max(budget.seconds - examples * cost.answer_seconds, 0)
        canvas_tokens = min(training_seconds / cost.token_seconds, MOST_EPOCHS * examples * cost.answer_tokens)
    else:
        examples = len(corpus)
        canvas_tokens = corpus.recipe.steps * corpus.recipe.batch_tokens
    tell(cost.text(examples, canvas_tokens))
    cost.check_disk(examples, corpus.folder, corpus.traces.folder)


def _first_denoiser(corpus: Corpus, shape: DenoiserShape, examples: list[Example], head_start: HeadStart) -> Denoiser:
    """Return the denoiser before its first step. A checkpoint, if there is one, later replaces its weights."""
    backbone = corpus.traces.tracer.backend.backbone
    if head_start.earlier:
        return head_start.earlier.denoiser(backbone.config)
    denoiser = random_denoiser(shape, backbone, examples, corpus.recipe.seed)
    if head_start.donor and not (corpus.folder / CHECKPOINT).exists():
        repository = head_start.donor.repository
        donor = DiffusionLFMForCausalLM.from_pretrained(repository, device_map=backbone.device, quantize=None)
        transfer(donor, denoiser, examples, corpus.traces, corpus.compiled)
    return denoiser


def _recorded_recipe(
    recipe: Recipe,
    shape: DenoiserShape,
    quantize: str | None,
    files: list[Path],
    examples: list[Example],
    head_start: HeadStart,
) -> dict[str, Any]:
    """Describe the run for the adapter's metadata. The shape is the real one, which a head start may have decided."""
    recorded = asdict(recipe) | {
        "depth": len(shape.layers),
        "width": shape.width,
        "hidden_size": shape.hidden_size,
        "draft_vocabulary": shape.vocabulary_size,
        "max_block_size": shape.max_block_size,
        "unshifted": not shape.shift_logits,
        "quantize": quantize,
        "files": [{"name": file.name, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()} for file in files],
        "answers": len(examples),
        "answer_tokens": sum(len(example.answer) for example in examples),
        "processes": processes().num_processes,
    }
    for option, saved in head_start.by_option().items():
        recorded[option] = recipe_of(saved.weights) if saved else None
    return recorded


def _train_and_save(trainer: Trainer, output: Output, save_seconds: float) -> dict[str, Any]:
    def publish() -> None:
        output.save(trainer.denoiser, steps=trainer.step, finished=False)

    trainer.run(output.folder / WORK / CHECKPOINT, save_seconds, publish)
    recipe = output.recipe
    if processes().is_main_process:
        scores = trainer.report()
        if scores:
            scores["context_tokens_per_pass"] = context_tokens_per_pass(trainer.held_out, trainer.traces)
        recipe = output.save(trainer.denoiser, steps=trainer.step, finished=True, held_out=scores)
        tell(comparison(scores))
    processes().wait_for_everyone()
    return recipe
