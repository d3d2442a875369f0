"""An example is the unit of training text."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property

from ...engine.model.cues import as_text
from ..images import Scene, image_digests


@dataclass(frozen=True)
class Example:
    """A prompt, followed by one answer."""

    ids: list[int]
    start: int  # the position of the prompt's last token
    scene: Scene | None = None  # the prompt, if it has images

    @classmethod
    def of(cls, prompt: Scene, answer: list[int]) -> "Example":
        return cls(prompt.ids + answer, len(prompt.ids) - 1, prompt if prompt.files else None)

    @property
    def answer(self) -> list[int]:
        return self.ids[self.start + 1 :]

    @cached_property
    def key(self) -> str:
        """A digest of the example's content, which names the file of its trace."""
        images = image_digests(self.scene.files) if self.scene else []
        return hashlib.sha256(json.dumps([self.start, self.ids, *images]).encode()).hexdigest()[:24]

    @cached_property
    def text(self) -> str:
        """The ids with one character for each, as the search for cues takes them."""
        return as_text(self.ids)
