"""One press of Generate: a prompt is decoded twice on a worker thread, while the page looks on and may stop it."""

import warnings
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from threading import Event
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __package__:
    from .recorder import Frame, Recorder
else:
    from recorder import Frame, Recorder

EXACT_METHODS = ("speculative", "autoregressive")
MAX_NEW_TOKENS = 512
MAX_CHARACTERS = 100_000  # checked before tokenising, which takes memory and the other visitors' time


@dataclass
class Side:
    """One method's answer: its latest frame, and at the end generate()'s output."""

    method: str
    frame: Frame = field(default_factory=lambda: Frame(0, []))
    output: Any = None
    share_read: float | None = None  # of the prompt; None until this side's turn has come

    @property
    def tokens(self) -> list[int]:
        return [position.token for position in self.frame.canvas]

    @property
    def tokens_per_second(self) -> float:
        return self.output.stats["tokens"] / self.output.stats["seconds"]


class Comparison:
    """A visitor's request, and its `sides`: the chosen method's answer, and the autoregressive one.

    A model that can't decode autoregressively has no `baseline`, and so only the first side.
    """

    def __init__(
        self,
        prompt: str,
        method: str,
        max_new_tokens: float | None,
        schema: str | None,
        image_path: str | None = None,
        baseline: bool = True,
    ) -> None:
        self.prompt = prompt
        self.max_new_tokens = int(max_new_tokens or 0)  # an empty box gives None
        self.schema = schema
        self.image_path = image_path
        self.sides = [Side(method), Side("autoregressive")] if baseline else [Side(method)]
        self.schema_warnings: list[str] = []
        self.started = Event()
        self.stopped = Event()

    def check(self) -> None:
        """Refuse what can be refused without waiting for the model."""
        _check_text("prompt", self.prompt)
        if not 1 <= self.max_new_tokens <= MAX_NEW_TOKENS:
            raise ValueError(f"New tokens must be a number from 1 to {MAX_NEW_TOKENS}. Fill one in.")
        if self.schema is not None:
            _check_text("schema", self.schema)

    def run(self, model: Any, tokenizer: Any, compiled: bool | None) -> None:
        """Fill in the sides. This raises CancelledError at the first pass after `stopped` is set."""
        self.started.set()
        images = [model.read_image(self.image_path, "The image")] if self.image_path else []
        inputs = model.chat_inputs([{"role": "user", "content": self.prompt}], images, tokenizer)
        self._check_fits(inputs["input_ids"].shape[1], model.limits.context)
        options = {"max_new_tokens": self.max_new_tokens, "json_schema": self.schema, "compile": compiled}
        for side in self.sides:  # they run in turn, because at the same time each would slow the other
            self._raise_if_stopped()
            side.share_read = 0.0
            with warnings.catch_warnings(record=True) as caught:
                warnings.filterwarnings("always", "json_schema")
                side.output = model.generate(
                    **inputs,
                    **options,
                    method=side.method,
                    tokenizer=tokenizer,
                    streamer=self._recorder(side),
                    return_dict_in_generate=True,
                )
            self._sort_out(caught)

    def _sort_out(self, caught: list[warnings.WarningMessage]) -> None:
        """Keep the warnings about the schema for the visitor, and pass the others on."""
        self.schema_warnings = []
        for warning in caught:
            if str(warning.message).startswith("json_schema"):
                self.schema_warnings.append(str(warning.message))
            else:
                warnings.warn(warning.message, stacklevel=1)

    def _check_fits(self, prompt_length: int, context: int | None) -> None:
        if context and prompt_length + self.max_new_tokens > context:
            raise ValueError(
                f"The prompt's {prompt_length:,} tokens and {self.max_new_tokens} new ones exceed the model's context "
                f"of {context:,}. Shorten the prompt, or lower New tokens."
            )

    def _recorder(self, side: Side) -> Recorder:
        def show(frame: Frame) -> None:
            self._raise_if_stopped()
            side.frame = frame

        def show_reading(share: float) -> None:
            self._raise_if_stopped()
            side.share_read = share

        return Recorder(show, show_reading)

    def _raise_if_stopped(self) -> None:
        if self.stopped.is_set():
            raise CancelledError


def _check_text(name: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"The {name} is too long: the limit is {MAX_CHARACTERS:,} characters. Shorten it.")
    if not text.strip():
        raise ValueError(f"The {name} is empty. Write one.")
