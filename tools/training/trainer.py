"""The training loop. A batch depends only on the seed and the step, so a resumed run equals an unbroken one."""

import math
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from random import Random

import torch
from accelerate import Accelerator
from safetensors import safe_open
from safetensors.torch import save

from ...engine.files import write_bytes
from ...engine.hub.formats import FORMAT_VERSION, check_format
from ...engine.model.backbone import Backbone
from ...engine.model.denoiser import Denoiser
from ..workspace import progress, tell
from .batches import TOKENS_PER_EXAMPLE, Batch, collate, sample_canvases
from .budget import Budget
from .example import Example
from .held_out import evaluate
from .objective import Objective, half_products, quick_products
from .optimizer import RotatedAdam
from .recipe import Recipe
from .traces import Traces

HELD_OUT = 64
REPORTS = 4
_BAR = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    return Random(f"{seed} epoch {epoch}").sample(range(count), count)


class Trainer:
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
        """It ends after `steps`, or with the `budget`."""
        self.accelerator = Accelerator(
            cpu=not torch.accelerator.is_available(), device_placement=False, mixed_precision="no"
        )
        self.denoiser, self.traces, self.recipe = denoiser, traces, recipe
        examples = sorted(examples, key=lambda example: example.key)
        held_out = min(HELD_OUT, len(examples) // 20)
        self.held_out, self.examples = examples[:held_out], examples[held_out:]
        self.objective = Objective(denoiser, backbone)
        self.optimizer = RotatedAdam(denoiser, recipe.transfer_rate if transferred else 1.0)
        self.step, self.steps, self.budget = 0, steps, budget

    def batch(self) -> Batch:
        """This process's share of the step's examples."""
        recipe, state = self.recipe, self.accelerator
        size = max(recipe.batch_tokens // TOKENS_PER_EXAMPLE, state.num_processes)
        items = []
        for draw in range(self.step * size, (self.step + 1) * size)[state.process_index :: state.num_processes]:
            epoch, at = divmod(draw, len(self.examples))
            example = self.examples[_order(recipe.seed, epoch, len(self.examples))[at]]
            canvases = sample_canvases(example, self.denoiser.shape.max_block_size, Random(f"{recipe.seed} {draw}"))
            items.append((example, canvases))
        return collate(items, self.traces.load, self.denoiser)

    def _progress(self) -> float:
        """From 0 to 1, by the steps or by the clock, whichever is ahead."""
        return max(self.step / self.steps, self.budget.trained() if self.budget else 0)

    @quick_products()
    def _update(self, objective: Objective, done: float) -> float:
        """One step. The rate has a short warm-up, and then goes down to nothing in a straight line."""
        batch = self.batch()
        with half_products():
            loss, _ = objective(batch)
        self.accelerator.backward(loss)
        if not math.isfinite(self.accelerator.clip_grad_norm_(self.denoiser.parameters(), 1.0)):
            raise RuntimeError(f"The loss is not finite at step {self.step}. Lower --learning-rate.")
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.learning_rate * min((self.step + 1) / min(20, self.steps), (1 - done) / 0.8, 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        return loss.item()

    def run(self, checkpoint: Path, save_seconds: float, publish: Callable[[], object] = lambda: None) -> None:
        """`publish` follows every checkpoint but the last. The first comes after one step."""
        if checkpoint.exists():
            self.load(checkpoint)
        objective, main = self.accelerator.prepare(self.objective), self.accelerator.is_main_process
        saved_at, average, done, reported = -math.inf, None, self._progress(), -1
        with progress(total=1, initial=done, desc="Training", bar_format=_BAR) as bar:
            while done < 1:
                if main and reported < int(done * REPORTS):
                    reported = int(done * REPORTS)
                    self.report()
                loss, done = self._update(objective, done), min(self._progress(), 1)
                average = loss if average is None else average + 0.1 * (loss - average)
                bar.set_postfix(step=self.step, loss=f"{average:.3f}", refresh=False)
                bar.update(done - bar.n)
                if main and (done == 1 or time.monotonic() - saved_at >= save_seconds):
                    self.save(checkpoint)
                    if self.budget:
                        self.budget.save()
                    if done < 1:
                        publish()
                    saved_at = time.monotonic()
        self.check_replicas()

    def report(self) -> dict[str, float]:
        if found := evaluate(self.objective, self.held_out, self.traces):
            tell(
                f"Step {self.step}, held out: {found['tokens_per_pass']:.2f} tokens per pass, loss {found['loss']:.3f}"
            )
        return found

    def check_replicas(self) -> None:
        sums = torch.stack([weight.detach().sum() for weight in self.denoiser.parameters()])
        if (self.accelerator.gather(sums[None]) != sums).any():
            raise RuntimeError("The processes' copies of the denoiser differ. Run them on identical hardware.")

    def save(self, file: Path) -> None:
        tensors = {f"denoiser/{name}": value for name, value in self.denoiser.state_dict().items()}
        for index, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": value for name, value in state.items()}
        write_bytes(file, save(tensors, {"format_version": str(FORMAT_VERSION), "step": str(self.step)}))

    def load(self, file: Path) -> None:
        groups: dict[str, dict[str, torch.Tensor]] = {}
        with safe_open(file, "pt") as saved:
            check_format(saved.metadata()["format_version"], str(file))
            self.step = int(saved.metadata()["step"])
            for key in saved.keys():
                group, name = key.split("/")
                groups.setdefault(group, {})[name] = saved.get_tensor(key).clone()
        self.denoiser.load_state_dict(groups.pop("denoiser"))
        state = {int(index): values for index, values in groups.items()}
        self.optimizer.load_state_dict({"state": state, "param_groups": self.optimizer.state_dict()["param_groups"]})
