"""A denoiser before its first step: its shape, and weights that are random, saved, or another backbone's."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...configuration_diffusion_lfm import DiffusionLFMConfig
from ...engine.hub.checkpoint import WEIGHTS_NAME, Weights, find_file, read_weights
from ...engine.hub.formats import check_format
from ...engine.hub.loading import Source
from ...engine.hub.shipped_adapters import ShippedAdapters
from ...engine.model.backbone import Backbone
from ...engine.model.denoiser import Denoiser, DenoiserShape
from .. import SHIPPED
from .example import Example
from .recipe import Recipe

HEAD_DEPTH = 2
NO_DONOR = "none"
_SHAPING = ("depth", "width", "hidden_size", "draft_vocabulary", "unshifted", "max_block_size")


@dataclass(frozen=True)
class Saved:
    """An adapter to start from."""

    repository: str
    config: DiffusionLFMConfig
    weights: Weights

    @classmethod
    def at(cls, repository: str, flag: str) -> "Saved":
        file = find_file(repository, WEIGHTS_NAME, {})
        config = DiffusionLFMConfig.from_pretrained(repository) if file else None
        if file is None or config is None:
            raise OSError(f"{flag} {repository} has no {WEIGHTS_NAME}. Give a folder that `train` wrote.")
        check_format(config.format_version, f"{repository}'s config.json")
        if config.denoiser is None:
            raise ValueError(f"{flag} {repository} is a merged checkpoint, and not an adapter. Leave it out.")
        return cls(repository, config, read_weights(file))

    @cached_property
    def source(self) -> Source:
        return Source.take({}, self.config, self.repository, {})

    def denoiser(self, base_config: Any) -> Denoiser:
        assert self.config.denoiser
        return self.weights.denoiser(self.config.denoiser, base_config)

    def misfit(self, source: Source) -> str | None:
        """Why it can't be carried over to that backbone."""
        if len(self.weights.tensors["gain"]) > source.config().hidden_size:
            return "it is wider than this backbone"
        sizes = {one.config().vocab_size for one in (self.source, source)}
        if len(sizes) > 1 or self.source.tokenizer().get_vocab() != source.tokenizer().get_vocab():
            return "its backbone has another tokenizer"
        return None


def find_earlier(repository: str, fingerprint: str) -> Saved:
    saved = Saved.at(repository, "--init-from")
    if saved.weights.metadata.get("base_fingerprint") != fingerprint:
        raise ValueError(
            f"--init-from {repository} is not an adapter for this backbone's weights. "
            "Leave it out or, if the tokenizer is the same, say --transfer-from."
        )
    return saved


def find_donor(repository: str | None, source: Source, recipe: Recipe) -> Saved | None:
    """By default the shipped adapter, for a wider relative of its backbone, unless the recipe asks for a shape."""
    if repository == NO_DONOR:
        return None
    if repository:
        donor = Saved.at(repository, "--transfer-from")
        if reason := donor.misfit(source):
            raise ValueError(f"--transfer-from {repository} can't be used: {reason}. Leave it out.")
        return donor
    config = source.config()
    shaped = any(getattr(recipe, name) != getattr(Recipe, name) for name in _SHAPING)
    if shaped or config.vocab_size != ShippedAdapters.of(str(SHIPPED), {}).vocab_size:
        return None  # and its backbone's tokenizer need not be fetched
    donor = Saved.at(str(SHIPPED), "--transfer-from")
    return donor if config.hidden_size > len(donor.weights.tensors["gain"]) and not donor.misfit(source) else None


def plan_shape(backbone: Backbone, recipe: Recipe, donor: Saved | None) -> DenoiserShape:
    """A donor decides all but where the backbone is read."""
    config, count = backbone.config, len(backbone.layers)
    given = donor.denoiser(donor.source.config()) if donor else None
    free = list(backbone.attentions)
    depth = len(given.layers) if given else recipe.depth or len(free)
    if depth > len(free):
        raise ValueError(f"--depth is {depth}, and the backbone has {len(free)} attention layers. Lower it.")
    if (hidden := recipe.hidden_size or config.hidden_size) > config.hidden_size:
        raise ValueError(f"--hidden-size is {hidden}, and the backbone's is {config.hidden_size}. Lower it.")
    # Spread over the upper middle, where heads that copy from the context tend to be.
    layers = []
    for j in range(1, depth + 1):
        target = count * (0.4 + 0.6 * j / (depth + 1)) - 1
        layers.append(free.pop(min(range(len(free)), key=lambda i: abs(free[i] - target))))
    taps = sorted({count // 2, count * 4 // 5} - {0})
    if given:
        return replace(given.shape, layers=sorted(layers), taps=taps, hidden_size=len(given.gain))
    return DenoiserShape(
        layers=sorted(layers),
        taps=taps,
        width=recipe.width or hidden * 4 // 3,
        head_depth=HEAD_DEPTH,
        vocabulary_size=min(recipe.draft_vocabulary, config.vocab_size),
        max_block_size=recipe.max_block_size,
        shift_logits=not recipe.unshifted,
        hidden_size=hidden if hidden < config.hidden_size else None,
    )


def token_counts(examples: list[Example], size: int) -> Tensor:
    """[size]: how often the answers have each token."""
    seen, counts = Counter(token for example in examples for token in example.answer), torch.zeros(size)
    counts[list(seen)] = torch.tensor(list(seen.values()), dtype=counts.dtype)
    return counts


@torch.no_grad()
def random_denoiser(shape: DenoiserShape, backbone: Backbone, examples: list[Example], seed: int) -> Denoiser:
    denoiser, generator = Denoiser(shape, backbone.config), torch.Generator().manual_seed(seed)
    for name, weight in denoiser.named_parameters():
        scale = weight.shape[-1] ** -0.5 if name.endswith(".weight") else 0.1
        # Blocks start close to the identity.
        weight.normal_(
            std=scale * (0.1 if name.endswith(("down.weight", "out.weight", "extra.weight")) else 0.7),
            generator=generator,
        )
    counts, size = token_counts(examples, backbone.config.vocab_size), len(denoiser.vocabulary)
    denoiser.vocabulary.copy_(counts.argsort(descending=True, stable=True)[:size].sort().values)
    named = counts[denoiser.vocabulary]
    frequencies = torch.cat([named, (counts.sum() - named.sum()).expand(2)]).log1p()
    denoiser.bias.copy_(frequencies - frequencies.mean())
    rows = backbone.head_rows(denoiser.vocabulary).cpu()
    rows = rows @ denoiser.lift.weight if denoiser.lift else rows
    denoiser.gain.fill_(1.5 / float((rows - rows.mean(dim=0)).norm(dim=1).mean()))  # logits of about this size
    return denoiser
