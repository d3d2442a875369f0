"""Prompts with images, as the tools use them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from ..engine.images import read_image
from ..engine.model.vision import EncodedPrompts
from ..engine.prompts.images import with_images


def image_digests(files: Sequence[Path]) -> list[str]:
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]


@dataclass(frozen=True, eq=False)
class Scene:
    """A prompt whose images stay in their files until they are wanted: a corpus's pixels would not fit in memory."""

    model: Any
    prompt: list[int]  # with one placeholder for each file
    files: Sequence[Path]

    def inputs(self) -> tuple[list[int], dict[str, Tensor]]:
        """Read the files, and return the prompt with all its image tokens, and generate()'s pixel inputs."""
        return with_images(self.model, self.prompt, [read_image(file) for file in self.files])

    @cached_property
    def ids(self) -> list[int]:
        ids, _ = self.inputs()
        return ids

    def read(self) -> EncodedPrompts:
        """Run the vision encoder on the images."""
        ids, pixels = self.inputs()
        return self.model.vision().read([ids], pixels)
