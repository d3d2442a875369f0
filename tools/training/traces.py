"""What the backbone computes on an example, kept on disk, so that training steps never run the backbone."""

from collections import deque
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save
from torch import Tensor

from ...engine.decode.calls import KeptPrefixes
from ...engine.decode.method import Engine
from ...engine.decode.sampling import not_finite
from ...engine.files import write_bytes
from ...engine.model.batch import upload
from ...engine.model.cache import SequenceCache
from ...engine.model.description import Norm
from ..chat import answer_batch
from ..images import Scene
from ..workspace import processes, progress
from .example import Example

TOP = 16  # of the backbone's distribution, which is nearly all of it at the target temperature
HEAD_ROWS = 512

Trace = dict[str, Tensor]
"""keys, values: [layers, kv_heads, length, head_dim]. taps, top_ids, top_logprobs: from `example.start` on.

The last token has no row, since nothing follows it.
"""


def unit(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=Norm.eps)


class Tracer:
    """Runs the backbone, and keeps what a denoiser would read: the engine's taps, and the keys of `layers`."""

    def __init__(self, engine: Engine, layers: list[int]) -> None:
        self.engine, self.backend, self.layers = engine, engine.backend, layers

    def opening(self, prompts: Sequence[list[int]]) -> SequenceCache:
        """In a new cache, what several prompts start with: a template's system message is read once, for all."""
        pool = self.backend.kv_pool()
        columns = zip(*prompts, strict=False) if len(prompts) > 1 else ()
        common = [column[0] for column in takewhile(lambda ids: len(set(ids)) == 1, columns)]
        with pool.lock, self.backend.running():
            cache = pool.open([])
            deque(self.backend.read(cache, common), maxlen=0)
        cache.trim()
        pool.tracing = True
        return cache

    def read(self, example: Example, opening: SequenceCache | None = None) -> Trace:
        """Of an answer that is given."""
        opening, seen = opening or self.opening([]), example.scene.read() if example.scene else None
        ids, pool = (seen.tokens[0] + example.answer if seen else example.ids)[:-1], opening.pool
        with pool.lock, self.backend.running():
            cache = pool.open(
                ids[: example.start + 1],
                [opening],
                provenance=self.backend.provenance(example.start + 1),
                expected=len(ids),
                embeddings=seen.embeddings if seen else None,
            )
            deque(self.backend.read(cache, ids), maxlen=0)
        return self._trace(example, cache)

    def write(self, model: Any, prompts: Sequence[Scene], **options: Any) -> list[tuple[Example, Trace]]:
        """Answers, each with the trace of the very passes that wrote it. `options` are generate()'s."""
        ids = [prompt.ids for prompt in prompts]
        opening = self.opening(ids)
        past = KeptPrefixes([len(opening.tokens)], [opening], self.engine.stamp)
        answers, output = answer_batch(model, ids, past_key_values=past, **prompts[0].inputs()[1], **options)
        if output.past_key_values is None:
            raise RuntimeError("Training needs prefix reuse, which this backbone failed. Run diffusion-lfm self-test.")
        examples, caches = map(Example.of, prompts, answers), output.past_key_values.caches
        return [(example, self._trace(example, cache)) for example, cache in zip(examples, caches, strict=True)]

    def _trace(self, example: Example, cache: SequenceCache) -> Trace:
        length = len(example.ids) - 1
        with self.backend.running():
            taps = torch.cat(cache.trail)[example.start - len(cache.tokens) :][: length - example.start]
            tops = [self.backend.logits(part).log_softmax(-1).topk(TOP) for part in taps[:, -1].split(HEAD_ROWS)]
            stores = [cache.pool.stores[layer] for layer in self.layers]
            held = [store[:, upload(cache.kv_slots[:length], store.device)].cpu() for store in stores]
            keys, values = torch.stack(held).chunk(2, dim=1)
            halves = {"taps": unit(taps.float()), "keys": keys, "values": values}
            halves["top_logprobs"] = torch.cat([top.values for top in tops])
            found = {name: tensor.to("cpu", torch.float16).contiguous() for name, tensor in halves.items()}
            if found["top_logprobs"].isnan().any():
                raise not_finite()
            return found | {"top_ids": torch.cat([top.indices for top in tops]).to("cpu", torch.int32)}


class Traces:
    """A file for each example, named by its content. `folder` must be for one backbone, taps and layers."""

    def __init__(self, folder: Path, tracer: Tracer) -> None:
        self.folder, self.tracer = folder, tracer

    def _file(self, example: Example) -> Path:
        return self.folder / f"{example.key}.safetensors"

    def keep(self, example: Example, trace: Trace) -> None:
        write_bytes(self._file(example), save(trace))

    def complete(self, examples: list[Example]) -> None:
        """Read those that have no file yet."""
        state = processes()
        missing = [one for one in examples[state.process_index :: state.num_processes] if not self._file(one).exists()]
        if missing:
            opening = self.tracer.opening([one.ids[: one.start] for one in missing])
            for example in progress(missing, desc="Reading the answers", unit="answer"):
                self.keep(example, self.tracer.read(example, opening))
        state.wait_for_everyone()

    def load(self, example: Example) -> Trace:
        return load_file(self._file(example))
