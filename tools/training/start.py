"""A denoiser before its first step: its shape, and weights that are random, saved, or another backbone's.

A *donor* is an adapter for another backbone, whose weights `transfer` carries over.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...configuration_diffusion_lfm import DiffusionLFMConfig
from ...engine.hub.checkpoint import WEIGHTS_NAME, Weights, read_weights
from ...engine.hub.formats import check_format
from ...engine.hub.loading import Source
from ...engine.hub.repository_files import find_file
from ...engine.hub.shipped_adapters import ShippedAdapters
from ...engine.model.backbone import Backbone
from ...engine.model.denoiser import Denoiser, DenoiserShape
from .. import SHIPPED
from .example import Example
from .recipe import DEFAULT_HIDDEN_SIZE, Recipe

HEAD_DEPTH = 2
NO_DONOR = "none"
FIRST_LOGIT_SIZE = 1.5  # roughly, for a random denoiser
_SHAPING_OPTIONS = ("depth", "width", "hidden_size", "draft_vocabulary", "unshifted", "max_block_size")
# These matrices write a block's output. They start small, so that the block starts close to the identity.
_OUTPUT_WEIGHTS = ("down.weight", "out.weight", "extra.weight")


@dataclass(frozen=True)
class Saved:
    """A saved adapter to start from."""

    repository: str
    config: DiffusionLFMConfig
    weights: Weights

    @classmethod
    def at(cls, repository: str, flag: str) -> "Saved":
        """Read the adapter in a repository. `flag` is the option that named it, for messages."""
        file = find_file(repository, WEIGHTS_NAME, {})
        if file is None:
            raise OSError(f"{flag} {repository} has no {WEIGHTS_NAME}. Give a folder that `train` wrote.")
        config = DiffusionLFMConfig.from_pretrained(repository)
        check_format(config.format_version, f"{repository}'s config.json")
        if config.denoiser is None:
            raise ValueError(f"{flag} {repository} is a merged checkpoint, and not an adapter. Leave it out.")
        return cls(repository, config, read_weights(file))

    @cached_property
    def source(self) -> Source:
        """The backbone that the adapter was trained for."""
        return Source.take({}, self.config, self.repository, {})

    @property
    def hidden_size(self) -> int:
        return len(self.weights.tensors["gain"])

    def denoiser(self, base_config: Any) -> Denoiser:
        assert self.config.denoiser
        return self.weights.denoiser(self.config.denoiser, base_config)

    def misfit(self, source: Source) -> str | None:
        """Return why the adapter can't be carried over to that backbone, or None if it can."""
        if self.hidden_size > source.config().hidden_size:
            return "it is wider than this backbone"
        same_size = self.source.config().vocab_size == source.config().vocab_size
        if not same_size or self.source.tokenizer().get_vocab() != source.tokenizer().get_vocab():
            return "its backbone has another tokenizer"
        return None


def find_earlier(repository: str, fingerprint: str) -> Saved:
    """Return the adapter for --init-from, which must be for the backbone with this fingerprint."""
    saved = Saved.at(repository, "--init-from")
    if saved.weights.metadata.get("base_fingerprint") != fingerprint:
        raise ValueError(
            f"--init-from {repository} is not an adapter for this backbone's weights. "
            "Leave it out or, if the tokenizer is the same, say --transfer-from."
        )
    return saved


def find_donor(repository: str, source: Source) -> Saved | None:
    """Return the adapter for --transfer-from."""
    if repository == NO_DONOR:
        return None
    donor = Saved.at(repository, "--transfer-from")
    reason = donor.misfit(source)
    if reason:
        raise ValueError(f"--transfer-from {repository} can't be used: {reason}. Leave it out.")
    return donor


def default_donor(source: Source, recipe: Recipe) -> Saved | None:
    """Return the shipped adapter if the backbone is a wider relative of its own, and the recipe asks for no shape."""
    if any(getattr(recipe, name) != getattr(Recipe, name) for name in _SHAPING_OPTIONS):
        return None
    config = source.config()
    if config.vocab_size != ShippedAdapters.of(str(SHIPPED), {}).vocab_size:
        return None  # This spares fetching the other backbone's tokenizer.
    donor = Saved.at(str(SHIPPED), "--transfer-from")
    if config.hidden_size <= donor.hidden_size or donor.misfit(source):
        return None
    return donor


def plan_shape(backbone: Backbone, recipe: Recipe, donor: Saved | None) -> DenoiserShape:
    """Choose a new denoiser's shape. A donor decides all of it, except where the backbone is read."""
    backbone_width = backbone.config.hidden_size
    hidden_size = recipe.hidden_size or min(backbone_width, DEFAULT_HIDDEN_SIZE)
    if hidden_size > backbone_width:
        raise ValueError(f"--hidden-size is {hidden_size}, and the backbone's is {backbone_width}. Lower it.")
    layer_count = len(backbone.layers)
    feature_layers = sorted({layer_count // 2, layer_count * 4 // 5} - {0})
    if donor:
        shape = donor.denoiser(donor.source.config()).shape
        layers = _attention_layers_to_read(backbone, len(shape.layers))
        return replace(shape, layers=layers, taps=feature_layers, hidden_size=donor.hidden_size)
    return DenoiserShape(
        layers=_attention_layers_to_read(backbone, recipe.depth or len(backbone.attentions)),
        taps=feature_layers,
        width=recipe.width or hidden_size * 4 // 3,
        head_depth=HEAD_DEPTH,
        vocabulary_size=min(recipe.draft_vocabulary, backbone.config.vocab_size),
        max_block_size=recipe.max_block_size,
        shift_logits=not recipe.unshifted,
        hidden_size=hidden_size if hidden_size < backbone_width else None,
    )


def _attention_layers_to_read(backbone: Backbone, depth: int) -> list[int]:
    """Spread `depth` layers over the last three fifths, where heads that copy from the context tend to be."""
    unused = list(backbone.attentions)
    if depth > len(unused):
        raise ValueError(f"--depth is {depth}, and the backbone has {len(unused)} attention layers. Lower it.")
    layers = []
    for number in range(1, depth + 1):
        target = len(backbone.layers) * (0.4 + 0.6 * number / (depth + 1)) - 1
        distances = [abs(layer - target) for layer in unused]
        layers.append(unused.pop(distances.index(min(distances))))
    return sorted(layers)


def token_counts(examples: list[Example], vocab_size: int) -> Tensor:
    """Count how often the answers have each token of the vocabulary."""
    seen = Counter(token for example in examples for token in example.answer)
    counts = torch.zeros(vocab_size)
    counts[list(seen)] = torch.tensor(list(seen.values()), dtype=counts.dtype)
    return counts


@torch.no_grad()
def random_denoiser(shape: DenoiserShape, backbone: Backbone, examples: list[Example], seed: int) -> Denoiser:
    """Make a denoiser with random weights, which drafts the examples' commonest tokens at about their frequency."""
    denoiser = Denoiser(shape, backbone.config)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in denoiser.named_parameters():
        scale = weight.shape[-1] ** -0.5 if name.endswith(".weight") else 0.1
        gain = 0.1 if name.endswith(_OUTPUT_WEIGHTS) else 0.7
        weight.normal_(std=scale * gain, generator=generator)

    counts = token_counts(examples, backbone.config.vocab_size)
    commonest = counts.argsort(descending=True, stable=True)[: len(denoiser.vocabulary)]
    denoiser.vocabulary.copy_(commonest.sort().values)
    inside = counts[denoiser.vocabulary]
    outside = counts.sum() - inside.sum()  # The last two classes both stand for tokens outside the draft vocabulary.
    log_counts = torch.cat([inside, outside.expand(2)]).log1p()
    denoiser.bias.copy_(log_counts - log_counts.mean())

    head_rows = backbone.head_rows(denoiser.vocabulary).cpu()
    if denoiser.lift:
        head_rows = head_rows @ denoiser.lift.weight
    row_norm = float((head_rows - head_rows.mean(dim=0)).norm(dim=1).mean())
    denoiser.gain.fill_(FIRST_LOGIT_SIZE / row_norm)
    return denoiser
