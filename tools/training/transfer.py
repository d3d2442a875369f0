"""Carrying a donor's adapter over to another backbone with the same tokenizer.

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
from ..console import progress
from .example import Example
from .objective import differentiable
from .start import token_counts
from .traces import Tracer, Traces, unit

ATTENTION_WEIGHTS = ("qkv.weight", "out.weight")
_NOT_COPIED = ("mask_embedding", "context.weight", "bridge.weight", "lift.weight", *ATTENTION_WEIGHTS)
TOKENS_PER_INPUT = 4  # The context matrix is fitted on so many answer tokens for each of its inputs.
RIDGE = 0.1
UNSEEN_COUNT = 0.05  # A token that no answer has still counts for this much.
EMBEDDING_ROWS = 4096  # So many embeddings are in memory at a time.

Samples = Iterable[tuple[Tensor, Tensor]]
"""Batches of inputs [n, in], each with the outputs [n, out] that a matrix should give for them."""


@torch.no_grad()
def transfer(donor: Any, denoiser: Denoiser, examples: list[Example], traces: Traces, compiled: bool | None) -> None:
    """Fill in `denoiser`, which is random, has the donor's shape, and has a bridge. `donor` is a whole model."""
    assert denoiser.bridge and denoiser.lift
    backbone = traces.tracer.backend.backbone
    donor_tracer = Tracer(donor.engine(compile=compiled), donor.denoiser.shape.layers)
    donor_network = Network(donor.denoiser, donor_tracer.backend.backbone, torch.float32, differentiable, unit)

    copied = {name: weight for name, weight in donor.denoiser.state_dict().items() if not name.endswith(_NOT_COPIED)}
    denoiser.load_state_dict(copied, strict=False)
    denoiser.bridge.weight.copy_(_fit(_embedding_samples(denoiser, backbone, donor_network, examples)))
    denoiser.lift.weight.copy_(_fit(_head_samples(denoiser, backbone, donor_network)).T)
    token_count = TOKENS_PER_INPUT * denoiser.context.weight.shape[1]
    denoiser.context.weight.copy_(_fit(_context_samples(examples, traces, donor_network, donor_tracer, token_count)))


def _fit(samples: Samples) -> Tensor:
    """Return the matrix [out, in] of a ridge regression. The fewer the samples, the more it is shrunk."""
    gram: Any = 0
    cross: Any = 0
    count = 0
    for inputs, outputs in samples:
        inputs = inputs.cpu().float()
        gram = gram + inputs.T @ inputs
        cross = cross + inputs.T @ outputs.cpu().float()
        count += len(inputs)
    gram = gram.double()
    gram.diagonal().mul_(1 + RIDGE * len(gram) / count).add_(1e-9)
    return torch.linalg.solve(gram, cross.double()).T.float()


def _embedding_samples(denoiser: Denoiser, backbone: Backbone, donor: Network, examples: list[Example]) -> Samples:
    """Pair our backbone's embeddings with the donor's. Common tokens count for more, and the mask for most."""
    counts = token_counts(examples, backbone.config.vocab_size)
    all_ids = torch.arange(MASK, len(counts))  # MASK is -1, so it comes just before the vocabulary.
    all_weights = (torch.cat([counts.sum()[None], counts]) + UNSEEN_COUNT)[:, None] ** 0.25
    mask_embedding = denoiser.mask_embedding.to(backbone.device)
    for ids, weights in zip(all_ids.split(EMBEDDING_ROWS), all_weights.split(EMBEDDING_ROWS), strict=True):
        embeddings = unit(backbone.embed(ids.to(backbone.device), mask_embedding))
        donor_embeddings = donor.words(ids.to(donor.backbone.device))
        yield embeddings.cpu() * weights, donor_embeddings.cpu() * weights


def _head_samples(denoiser: Denoiser, backbone: Backbone, donor: Network) -> Samples:
    """Pair the rows of our backbone's head with the rows from which the donor reads the same tokens' logits."""
    rows = backbone.head_rows(denoiser.vocabulary)
    identity = torch.eye(len(donor.gain)).to(donor.gain)
    donor_rows = donor.readout(donor.lift(identity)).T
    return [(rows - rows.mean(dim=0), donor_rows - donor_rows.mean(dim=0))]


def _context_samples(
    examples: list[Example], traces: Traces, donor: Network, donor_tracer: Tracer, token_count: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair our backbone's states with what the donor makes of its own backbone's states on the same text."""
    remaining = token_count
    with progress(total=token_count, desc="Carrying the adapter over", unit="token") as bar:
        for example in sorted(examples, key=lambda example: example.key):
            if remaining <= 0:
                return
            donor_states = donor_tracer.read(Example(example.ids, example.start))["taps"].flatten(1)
            states = traces.load(example)["taps"].flatten(1)[: len(donor_states)]
            yield states, donor.context(donor_states.to(donor.gain))
            bar.update(min(len(states), remaining))
            remaining -= len(states)
