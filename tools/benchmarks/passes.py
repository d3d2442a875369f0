"""The contender `passes`, which shows what a block-diffusion checkpoint's step costs beside a plain pass.

Its first token counts as there once the prompt is read, so the report's Round is the mean time of a step or a pass.
"""

import math
from typing import Any

from ...engine.conventions import request_options
from ...engine.decode.scheduler import Scheduler
from ...engine.decode.sequence import Sequence
from ...engine.model.backbone import Backbone
from ...engine.model.batch import Segment
from .contenders import Case, Contender, Result


def passes_contender(model: Any, options: dict[str, Any]) -> Contender:
    """`options` may have `steps`, `compile`, and `plain` for passes that do nothing but give logits."""
    if not model.limits.has_own_sampler or options.keys() - {"steps", "compile", "plain"}:
        raise ValueError(
            "The contender passes is for a block-diffusion checkpoint, and takes steps, compile and plain."
        )
    kind = PlainPasses if options.get("plain") else Steps
    return kind(model, model.engine(compile=options.get("compile")), options.get("steps", model.limits.steps))


class Steps:
    """The checkpoint's own sampler. A step includes its draw, its feedback, and its share of rereading blocks."""

    def __init__(self, model: Any, engine: Any, steps: int) -> None:
        self.model = model
        self.engine = engine
        self.steps = steps

    def __call__(self, case: Case) -> Result:
        prompt = _only_prompt(case)
        options = request_options(self.model, len(prompt), steps=self.steps, max_new_tokens=case.max_new_tokens)
        sequence = Sequence(prompt, options, options.sampler(seed=0))
        scheduler = Scheduler(self.engine)
        scheduler.add(sequence)
        result = Result([sequence.tokens], weight_bytes=self.engine.backend.weight_bytes())
        while scheduler.busy:
            scheduler.step()
            if scheduler.counts.forward_passes:
                result.saw_token()
        result.end()
        if sequence.error:
            raise sequence.error
        result.passes = scheduler.counts.forward_passes
        result.denoising_passes = scheduler.counts.denoising_steps
        return result


class PlainPasses:
    """As many passes over as many rows, with their logits, through the same layers without their modulation."""

    def __init__(self, model: Any, engine: Any, steps: int) -> None:
        parent = Backbone(model.backbone)
        parent.uniform_diffusion = None
        self.backend = type(engine.backend)(parent)
        self.block_size = model.limits.block_size
        self.steps = steps

    def __call__(self, case: Case) -> Result:
        backend = self.backend
        prompt = _only_prompt(case)
        block = [prompt[position % len(prompt)] for position in range(self.block_size)]
        blocks = math.ceil(case.max_new_tokens / self.block_size)
        result = Result([(block * blocks)[: case.max_new_tokens]], weight_bytes=backend.weight_bytes())
        with backend.running():
            cache = backend.kv_pool().open([], expected=len(prompt) + blocks * self.block_size)
            list(backend.read(cache, prompt))
            result.saw_token()
            for _ in range(blocks):
                for _ in range(self.steps):
                    output = backend.forward(backend.batch([Segment(cache, block, canvas=self.block_size)]))
                    backend.logits(output.hidden(0))[0, 0].item()  # Reading a value waits for an accelerator.
                output.commit([range(self.block_size)])
        result.end()
        result.passes = 1 + blocks * self.steps
        return result


def _only_prompt(case: Case) -> list[int]:
    if len(case.prompts) > 1:
        raise ValueError("The contender passes takes one prompt at a time. Leave --batch-size out.")
    return case.prompts[0]
