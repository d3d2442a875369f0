"""The training loop. A batch depends only on the seed and the step, so a resumed run equals an unbroken one."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from random import Random

import torch
from accelerate import Accelerator
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from ...engine.files import write_bytes
from ...engine.hub.formats import FORMAT_VERSION, check_format
from ...engine.model.backbone import Backbone
from ...engine.model.denoiser import Denoiser
from ..console import progress, tell
from .batches import TOKENS_PER_EXAMPLE, Batch, collate, sample_canvases
from .budget import Budget
from .example import Example
from .held_out import evaluate
from .objective import Objective, half_products, quick_products
from .optimizer import RotatedAdam
from .recipe import Recipe
from .traces import Traces

HELD_OUT_EVERY = 20  # One example in so many is held out, up to MOST_HELD_OUT.
MOST_HELD_OUT = 64
REPORTS = 4  # on the held-out examples, before the last one
WARM_UP_STEPS = 20
DECAY_SHARE = 0.8  # The learning rate falls to 0 in a straight line over this last share of the run.
MAX_GRADIENT_NORM = 1.0
LOSS_SMOOTHING = 0.1  # for the progress bar
_BAR = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, count: int) -> list[int]:
    return Random(f"{seed} epoch {epoch}").sample(range(count), count)


class Trainer:
    """Trains a denoiser on the examples, until `steps` are done or the `budget` ends."""

    def __init__(
        self,
        denoiser: Denoiser,
        backbone: Backbone,
        examples: list[Example],
        traces: Traces,
        recipe: Recipe,
        steps: int,
        budget: Budget | None = None,
        transferred: bool = False,
    ) -> None:
        self.accelerator = Accelerator(
            cpu=not torch.accelerator.is_available(), device_placement=False, mixed_precision="no"
        )
        self.denoiser = denoiser
        self.traces = traces
        self.recipe = recipe
        self.steps = steps
        self.budget = budget
        self.step = 0
        examples = sorted(examples, key=lambda example: example.key)  # The keys are digests, so this shuffles.
        held_out_count = min(MOST_HELD_OUT, len(examples) // HELD_OUT_EVERY)
        self.held_out = examples[:held_out_count]
        self.examples = examples[held_out_count:]
        self.objective = Objective(denoiser, backbone)
        self.optimizer = RotatedAdam(denoiser, recipe.transfer_rate if transferred else 1.0)

    def run(self, checkpoint: Path, save_seconds: float, publish: Callable[[], object] = lambda: None) -> None:
        """Train to the end, from the checkpoint if there is one.

        It is saved after the first step, every `save_seconds`, and at the end. `publish` follows all but the last save.
        """
        if checkpoint.exists():
            self.load(checkpoint)
        objective = self.accelerator.prepare(self.objective)
        is_main = self.accelerator.is_main_process
        saved_at = -math.inf
        last_report = -1
        mean_loss = None
        done = self._share_done()
        with progress(total=1, initial=done, desc="Training", bar_format=_BAR) as bar:
            while done < 1:
                if is_main and last_report < int(done * REPORTS):
                    last_report = int(done * REPORTS)
                    self.report()
                loss = self._update(objective, done)
                done = self._share_done()
                mean_loss = loss if mean_loss is None else mean_loss + LOSS_SMOOTHING * (loss - mean_loss)
                bar.set_postfix(step=self.step, loss=f"{mean_loss:.3f}", refresh=False)
                bar.update(done - bar.n)
                if is_main and (done == 1 or time.monotonic() - saved_at >= save_seconds):
                    self.save(checkpoint)
                    if self.budget:
                        self.budget.save()
                    if done < 1:
                        publish()
                    saved_at = time.monotonic()
        self._check_replicas()

    def _share_done(self) -> float:
        """Return a number from 0 to 1, by the steps or by the clock, whichever is ahead."""
        by_clock = self.budget.trained() if self.budget else 0
        return min(max(self.step / self.steps, by_clock), 1)

    def batch(self) -> Batch:
        """Return this process's share of the current step's batch."""
        seed = self.recipe.seed
        workers = self.accelerator.num_processes
        size = max(self.recipe.batch_tokens // TOKENS_PER_EXAMPLE, workers)
        draws = range(self.step * size, (self.step + 1) * size)
        items = []
        for draw in draws[self.accelerator.process_index :: workers]:
            epoch, place = divmod(draw, len(self.examples))
            example = self.examples[_epoch_order(seed, epoch, len(self.examples))[place]]
            canvases = sample_canvases(example, self.denoiser.shape.max_block_size, Random(f"{seed} {draw}"))
            items.append((example, canvases))
        return collate(items, self.traces.load, self.denoiser)

    @quick_products()
    def _update(self, objective: Objective, done: float) -> float:
        """Take one step, when the share `done` of the run has passed. Returns its loss."""
        batch = self.batch()
        with half_products():
            loss, _ = objective(batch)
        self.accelerator.backward(loss)
        gradient_norm = self.accelerator.clip_grad_norm_(self.denoiser.parameters(), MAX_GRADIENT_NORM)
        if not math.isfinite(gradient_norm):
            raise RuntimeError(f"The loss is not finite at step {self.step}. Lower --learning-rate.")
        warm_up = (self.step + 1) / min(WARM_UP_STEPS, self.steps)
        decay = (1 - done) / DECAY_SHARE
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.learning_rate * min(warm_up, decay, 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        return loss.item()

    def report(self) -> dict[str, float]:
        """Measure the denoiser on the held-out examples, and tell the user."""
        scores = evaluate(self.objective, self.held_out, self.traces)
        if scores:
            tokens_per_pass = scores["tokens_per_pass"]
            tell(f"Step {self.step}, held out: {tokens_per_pass:.2f} tokens per pass, loss {scores['loss']:.3f}")
        return scores

    def _check_replicas(self) -> None:
        sums = torch.stack([weight.detach().sum() for weight in self.denoiser.parameters()])
        if (self.accelerator.gather(sums[None]) != sums).any():
            raise RuntimeError("The processes' copies of the denoiser differ. Run them on identical hardware.")

    def save(self, file: Path) -> None:
        """Write a checkpoint. Its tensors are named "denoiser/NAME", or "INDEX/NAME" for the optimiser's state."""
        tensors = {f"denoiser/{name}": value for name, value in self.denoiser.state_dict().items()}
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": value for name, value in state.items()}
        metadata = {"format_version": str(FORMAT_VERSION), "step": str(self.step)}
        write_bytes(file, save(tensors, metadata), private=True)

    def load(self, file: Path) -> None:
        groups: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        try:
            with safe_open(file, "pt") as saved:
                check_format(saved.metadata()["format_version"], str(file))
                self.step = int(saved.metadata()["step"])
                for key in saved.keys():
                    group, name = key.split("/")
                    groups[group][name] = saved.get_tensor(key).clone()
        except SafetensorError as error:
            raise OSError(
                f"{file} is cut short or damaged ({error}). Restore it, or delete it to train anew on the same answers."
            ) from error
        self.denoiser.load_state_dict(groups.pop("denoiser"))
        state = {int(index): values for index, values in groups.items()}
        self.optimizer.load_state_dict({"state": state, "param_groups": self.optimizer.state_dict()["param_groups"]})
