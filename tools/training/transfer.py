"""Carrying an adapter over to another backbone with the same tokenizer.

Most of what a denoiser knows is about text, and is copied. The matrices that touch the backbone are fitted by least
squares to give what the donor's gave. Attention starts afresh, since two backbones' keys have nothing in common.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...engine.model.backbone import Backbone
from ...engine.model.batch import MASK
from ...engine.model.denoiser import Denoiser, Network
from ..workspace import progress
from .example import Example
from .objective import differentiable
from .start import token_counts
from .traces import Tracer, Traces, unit

ATTENTION = ("qkv.weight", "out.weight")
OWN = ("mask_embedding", "context.weight", "bridge.weight", "lift.weight", *ATTENTION)
SAMPLES = 4  # answer tokens for each input of the context's matrix
RIDGE = 0.1
ROWS = 4096  # embeddings at a time

Pairs = Iterable[tuple[Tensor, Tensor]]


def _fit(pairs: Pairs) -> Tensor:
    """The matrix [out, in] that best takes each pair's rows [n, in] to its rows [n, out]. Few rows shrink it more."""
    gram: Any = 0
    cross: Any = 0
    count = 0
    for x, y in pairs:
        x, y = x.cpu().float(), y.cpu().float()
        gram, cross, count = gram + x.T @ x, cross + x.T @ y, count + len(x)
    gram = gram.double()
    gram.diagonal().mul_(1 + RIDGE * len(gram) / count).add_(1e-9)
    return torch.linalg.solve(gram, cross.double()).T.float()


def _words(new: Denoiser, backbone: Backbone, old: Network, examples: list[Example]) -> Iterator[tuple[Tensor, Tensor]]:
    """Both sides' embeddings. Common tokens count for more, and the mask for most."""
    counts = token_counts(examples, backbone.config.vocab_size)
    weights = (torch.cat([counts.sum()[None], counts]) + 0.05)[:, None] ** 0.25
    ids, mask = torch.arange(MASK, len(counts)), new.mask_embedding.to(backbone.device)
    for some, weight in zip(ids.split(ROWS), weights.split(ROWS), strict=True):
        ours, theirs = unit(backbone.embed(some.to(backbone.device), mask)), old.words(some.to(old.backbone.device))
        yield ours.cpu() * weight, theirs.cpu() * weight


def _contexts(
    examples: list[Example], traces: Traces, old: Network, tracer: Tracer, tokens: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Our backbone's states, and what the donor makes of its own backbone's on the same text."""
    with progress(total=tokens, desc="Carrying the adapter over", unit="token") as bar:
        for example in sorted(examples, key=lambda one: one.key):
            if tokens > 0:
                theirs = tracer.read(Example(example.ids, example.start))["taps"].flatten(1)
                ours = traces.load(example)["taps"].flatten(1)[: len(theirs)]
                yield ours, old.context(theirs.to(old.gain))
                bar.update(min(len(ours), tokens))
                tokens -= len(ours)


@torch.no_grad()
def transfer(donor: Any, new: Denoiser, examples: list[Example], traces: Traces, compiled: bool | None) -> None:
    """`donor` is a whole model, and `new` a random denoiser of its shape, with a bridge."""
    assert new.bridge and new.lift
    backbone, tracer = (
        traces.tracer.backend.backbone,
        Tracer(donor.engine(compile=compiled), donor.denoiser.shape.layers),
    )
    old = Network(donor.denoiser, tracer.backend.backbone, torch.float32, differentiable, unit)
    shared = {name: weight for name, weight in donor.denoiser.state_dict().items() if not name.endswith(OWN)}
    new.load_state_dict(shared, strict=False)
    new.bridge.weight.copy_(_fit(_words(new, backbone, old, examples)))
    ours, theirs = backbone.head_rows(new.vocabulary), old.readout(old.lift(torch.eye(len(old.gain)).to(old.gain))).T
    new.lift.weight.copy_(_fit([(ours - ours.mean(dim=0), theirs - theirs.mean(dim=0))]).T)
    new.context.weight.copy_(_fit(_contexts(examples, traces, old, tracer, SAMPLES * new.context.weight.shape[1])))
