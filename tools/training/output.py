"""The repository that a training run writes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...auto import read_code
from ...configuration_diffusion_lfm import DiffusionLFMConfig
from ...engine.decode.options import DEFAULT_NEW_TOKENS
from ...engine.hub.checkpoint import WEIGHTS_NAME, Weights, read_weights
from ...engine.hub.eight_bits import rounded
from ...engine.hub.repository import is_saved, save_repository
from ...engine.model.denoiser import Denoiser


@dataclass(frozen=True)
class Output:
    """Writes the repository, at every checkpoint and at the end."""

    folder: Path
    config: DiffusionLFMConfig
    fingerprint: str  # of the backbone
    recipe: dict[str, Any]  # how the adapter is made, for its metadata and its model card

    def save(self, denoiser: Denoiser, **state: Any) -> dict[str, Any]:
        """Save the denoiser with its matrices in 8 bits. Returns the recorded recipe, to which `state` is added."""
        tensors = {name: tensor.cpu() for name, tensor in denoiser.state_dict().items()}
        for name, _ in denoiser.named_parameters():
            tensors[name] = rounded(tensors[name]) if name.endswith(".weight") else tensors[name].bfloat16()
        recipe = self.recipe | state
        weights = Weights(tensors, {"base_fingerprint": self.fingerprint, "recipe": json.dumps(recipe)})
        generation = {"max_new_tokens": DEFAULT_NEW_TOKENS}
        save_repository(self.folder, read_code(), self.config, generation, weights, card=recipe["finished"])
        return recipe


def recipe_of(weights: Weights) -> dict[str, Any]:
    return json.loads(weights.metadata.get("recipe", "{}"))


def finished_recipe(folder: Path) -> dict[str, Any] | None:
    """Return the recipe of the adapter in the folder, or None if no run has finished there."""
    if not is_saved(folder):
        return None
    recipe = recipe_of(read_weights(folder / WEIGHTS_NAME))
    return recipe if recipe.get("finished", True) else None
