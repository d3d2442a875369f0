"""A whole run: an estimate, answers and their traces, training, and a loadable repository."""

import hashlib
import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list

from ...auto import read_code
from ...configuration_diffusion_lfm import DiffusionLFMConfig
from ...engine.decode.options import DEFAULT_NEW_TOKENS
from ...engine.files import write_bytes
from ...engine.hub.checkpoint import WEIGHTS_NAME, Weights, read_weights
from ...engine.hub.eight_bits import rounded
from ...engine.hub.loading import Source
from ...engine.hub.repository import is_saved, save_repository
from ...engine.model.backbone import Backbone
from ...engine.model.denoiser import Denoiser
from ...engine.model.vision import is_vision_model
from ...engine.runtime import Runtime
from ...modeling_diffusion_lfm import DiffusionLFMForCausalLM
from ..images import image_digests
from ..records import read_records
from ..workspace import check_owner, claim, digest, processes, revision, tell, warn
from .budget import Budget
from .corpus import Corpus
from .estimate import EPOCHS, Estimate, estimate
from .recipe import Recipe
from .start import Saved, find_donor, find_earlier, plan_shape, random_denoiser
from .traces import Tracer, Traces
from .trainer import Trainer
from .transfer import transfer

WORK = "work"


@dataclass(frozen=True)
class Output:
    """The repository, which is written at every checkpoint. `record` is the recipe, for its metadata and its card."""

    folder: Path
    config: DiffusionLFMConfig
    fingerprint: str
    record: dict[str, Any]

    def save(self, denoiser: Denoiser, **state: Any) -> dict[str, Any]:
        tensors = {name: one.cpu() for name, one in denoiser.state_dict().items()}
        for name, _ in denoiser.named_parameters():
            tensors[name] = rounded(tensors[name]) if name.endswith(".weight") else tensors[name].bfloat16()
        record, generation = self.record | state, {"max_new_tokens": DEFAULT_NEW_TOKENS}
        weights = Weights(tensors, {"base_fingerprint": self.fingerprint, "recipe": json.dumps(record)})
        save_repository(self.folder, read_code(), self.config, generation, weights, card=record["finished"])
        return record


def _recipe_of(weights: Weights) -> dict[str, Any]:
    return json.loads(weights.metadata.get("recipe", "{}"))


def _announce(cost: Estimate, corpus: Corpus, budget: Budget | None) -> None:
    recipe = corpus.recipe
    examples, tokens = len(corpus), float(recipe.steps * recipe.batch_tokens)
    if budget:
        examples = budget.examples(cost, examples)
        left = max(budget.seconds - examples * cost.answer_seconds, 0)
        tokens = min(left / cost.token_seconds, 2 * EPOCHS * examples * cost.answer_tokens)
    tell(cost.text(examples, tokens))
    cost.check_disk(examples, corpus.folder, corpus.traces.folder)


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
    work, started = output / WORK, time.monotonic()
    older = check_owner(output, work, asdict(recipe)) and revision(work) < 2
    if older and (recipe.minutes or recipe.hidden_size or transfer_from):
        raise ValueError(
            f"{output} holds a run without those options. Resume it as it was, or choose another --output."
        )
    read = [(record, file.parent) for file in files for record in read_records(file)]
    seeing = is_vision_model(source.whole_config())
    records = [record.with_images(folder) if seeing else record for record, folder in read]
    fingerprint = source.fingerprint()
    earlier = find_earlier(init_from, fingerprint) if init_from else None
    donor = None if earlier or older else find_donor(transfer_from, source, recipe)
    if not donor and recipe.transfer_rate != Recipe.transfer_rate:
        warn("--transfer-rate has no effect, since this run is no transfer. To slow all weights, use --learning-rate.")
    config = DiffusionLFMConfig(source.name, source.commit(), block_size=recipe.block_size, prefix_window=None)
    config.steps = max(1, recipe.block_size * 3 // 4)
    model = DiffusionLFMForCausalLM(config, source.model(**load_options), source=source).requires_grad_(False)
    denoiser = earlier.denoiser(source.config()) if earlier else None
    shape = denoiser.shape if denoiser else plan_shape(Backbone(model.backbone), recipe, donor)
    model.runtime, config.denoiser = Runtime(shape.taps, source.name), shape.facts()
    held = fingerprint + (f" in {load_options['quantize']}" if load_options.get("quantize") else "")
    starts: dict[str, Saved | None] = {"init_from": earlier, "transfer_from": donor}
    inputs = {
        "backbone's weights": held,
        "prompts": digest([(one.messages, one.finished, *image_digests(one.images)) for one in records]),
        **{name: start and digest(start.weights.metadata) for name, start in starts.items()},
    }
    claim(output, work, asdict(recipe) | inputs)
    write_bytes(work / ".gitignore", b"*\n")
    if is_saved(output) and (record := _recipe_of(read_weights(output / WEIGHTS_NAME))).get("finished", True):
        warn(f"{output} is finished, and was left as it is. Delete its {WEIGHTS_NAME} to have it written again.")
        return record

    tracer = Tracer(model.engine(compile=compiled), shape.layers)
    traces = Traces((trace_dir or work / "traces") / digest([held, shape.taps, shape.layers]), tracer)
    corpus, backbone = Corpus(model, recipe, records, work, traces, compiled), tracer.backend.backbone
    budget = Budget(recipe.minutes, work / "budget.json", started) if recipe.minutes else None
    (cost,) = broadcast_object_list([estimate(model, corpus, shape)])  # each one's clock would give it other rounds
    _announce(cost, corpus, budget)
    examples = corpus.build(budget.rounds(cost, len(corpus)) if budget else [len(corpus)])

    checkpoint, tokens = work / "checkpoint.safetensors", sum(len(example.answer) for example in examples)
    denoiser = denoiser or random_denoiser(shape, backbone, examples, recipe.seed)
    if donor and not checkpoint.exists():
        giver = DiffusionLFMForCausalLM.from_pretrained(donor.repository, device_map=backbone.device, quantize=None)
        transfer(giver, denoiser, examples, traces, compiled)
        del giver
    steps = max(2 * EPOCHS * tokens // recipe.batch_tokens, 1) if budget else recipe.steps
    denoiser.to(backbone.device, torch.float32)
    trainer = Trainer(denoiser, backbone, examples, traces, recipe, steps, budget, transferred=bool(donor))
    record = asdict(recipe) | {
        "depth": len(shape.layers),
        "width": shape.width,
        "hidden_size": shape.hidden_size,
        "draft_vocabulary": shape.vocabulary_size,
        "max_block_size": shape.max_block_size,
        "unshifted": not shape.shift_logits,
        "quantize": load_options.get("quantize"),
        "files": [{"name": file.name, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()} for file in files],
        "answers": len(examples),
        "answer_tokens": tokens,
        "processes": processes().num_processes,
        **{name: start and _recipe_of(start.weights) for name, start in starts.items()},
    }
    repository = Output(output, config, fingerprint, record)
    trainer.run(checkpoint, save_seconds, lambda: repository.save(denoiser, steps=trainer.step, finished=False))
    if processes().is_main_process:
        record = repository.save(denoiser, steps=trainer.step, finished=True, held_out=trainer.report())
    processes().wait_for_everyone()
    return record
