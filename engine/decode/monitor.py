"""The caller's side of a running call: streamers and stopping criteria.

transformers shows these one column of the whole batch at a time. Our sequences advance unevenly, so a column is shown
once every live one has reached it, and one that ran ahead of a stop is cut back.
"""

from typing import Any

import torch
from torch import Tensor

from ..model.batch import HOST, upload
from .method import Preview
from .options import Options
from .sequence import Sequence


def columns(sequences: list[Sequence], first: int, stop: int, device: torch.device) -> Tensor:
    """[sequences, stop - first]: those columns of the new tokens, with padding after each sequence's end."""
    return upload(_padded(sequences, first, stop), device)


def _padded(sequences: list[Sequence], first: int, stop: int) -> list[list[int]]:
    rows = ((one.tokens[first:stop], one.options.padding) for one in sequences)
    return [row + [padding] * (stop - first - len(row)) for row, padding in rows]


class Monitor:
    def __init__(self, sequences: list[Sequence], options: Options, device: torch.device, streams: bool) -> None:
        self.sequences, self.criteria, self.device = sequences, options.stopping_criteria, device
        self.streamer: Any = options.streamer if streams else None
        self.prompts = upload([sequence.shown for sequence in sequences], HOST)
        self.checked = self.streamed = 0
        if self.streamer is not None:
            self.streamer.put(self.prompts)

    def _reached(self) -> int:
        live = [len(one.tokens) for one in self.sequences if not one.finish]
        return min(live) if live else max(len(one.tokens) for one in self.sequences)

    def update(self, preview: Preview) -> None:
        """`preview` is the first sequence's."""
        while self.criteria and self.checked < self._reached():
            self.checked += 1
            ids = torch.cat([self.prompts, columns(self.sequences, 0, self.checked, HOST)], dim=1).to(self.device)
            for criterion in self.criteria:
                stops = torch.as_tensor(criterion(ids, None)).flatten().expand(len(self.sequences)).tolist()
                for sequence, stop in zip(self.sequences, stops, strict=True):
                    if stop and len(sequence.tokens) >= self.checked:
                        sequence.cut(self.checked)
        if self.streamer is None:
            return
        self.stream()
        if len(self.sequences) == 1 and not self.sequences[0].finish:
            if preview.tokens and hasattr(self.streamer, "put_draft"):
                self.streamer.put_draft(value=upload([preview.tokens], HOST))
            if hasattr(self.streamer, "put_canvas"):
                self.streamer.put_canvas(*preview)

    def stream(self) -> None:
        if (reached := self._reached()) > self.streamed:
            new, self.streamed = _padded(self.sequences, self.streamed, reached), reached
            for tokens in new if len(new) == 1 else zip(*new, strict=True):  # one's whole run, or a batch's columns
                self.streamer.put(upload(tokens, HOST))
