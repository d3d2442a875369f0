"""The caller's side of a running call: streamers and stopping criteria.

transformers shows these one column of the whole batch at a time. Our sequences advance unevenly, so a column is shown
once every live sequence has reached it, and a sequence that ran ahead of a stop is cut back.
"""

from typing import Any

import torch
from torch import Tensor

from ..model.batch import HOST, upload
from .method import Preview
from .options import Options
from .sequence import Sequence


def answers(sequences: list[Sequence], device: torch.device) -> Tensor:
    """The new tokens as [sequences, longest answer], with padding after each sequence's end."""
    return upload(_padded(sequences, 0, max(len(sequence.tokens) for sequence in sequences)), device)


def _padded(sequences: list[Sequence], start: int, stop: int) -> list[list[int]]:
    rows = []
    for sequence in sequences:
        tokens = sequence.tokens[start:stop]
        rows.append(tokens + [sequence.options.padding] * (stop - start - len(tokens)))
    return rows


class Monitor:
    """Shows the sequences' new columns to the stopping criteria, and if `streams` to the streamer."""

    def __init__(self, sequences: list[Sequence], options: Options, device: torch.device, streams: bool) -> None:
        self.sequences = sequences
        self.criteria = options.stopping_criteria
        self.device = device
        self.streamer: Any = options.streamer if streams else None
        self.prompts = upload([sequence.shown for sequence in sequences], HOST)
        self.checked_columns = 0
        self.streamed_columns = 0
        if self.streamer is not None:
            self.streamer.put(self.prompts)

    def update(self, preview: Preview) -> None:
        """Catch up after a step. `preview` is the first sequence's."""
        while self.criteria and self.checked_columns < self._complete_columns():
            self._check_next_column()
        if self.streamer is None:
            return
        self.stream()
        if len(self.sequences) == 1 and not self.sequences[0].finish:
            self._show_preview(preview)

    def show_reading(self) -> None:
        """Tell the streamer how far the first prompt has been read, as long as some of it is left."""
        sequence = self.sequences[0]
        if hasattr(self.streamer, "put_progress") and sequence.cache and sequence.live:
            read = len(sequence.cache.tokens)
            if read < len(sequence.prompt):
                self.streamer.put_progress(read, len(sequence.prompt))

    def stream(self) -> None:
        """Give the streamer what is new: a single sequence's tokens at once, and a batch's column by column."""
        complete = self._complete_columns()
        if complete <= self.streamed_columns:
            return
        rows = _padded(self.sequences, self.streamed_columns, complete)
        self.streamed_columns = complete
        pieces = rows if len(rows) == 1 else zip(*rows, strict=True)
        for tokens in pieces:
            self.streamer.put(upload(tokens, HOST))

    def _complete_columns(self) -> int:
        unfinished = [len(sequence.tokens) for sequence in self.sequences if not sequence.finish]
        return min(unfinished) if unfinished else max(len(sequence.tokens) for sequence in self.sequences)

    def _check_next_column(self) -> None:
        self.checked_columns += 1
        length = self.checked_columns
        ids = torch.cat([self.prompts, upload(_padded(self.sequences, 0, length), HOST)], dim=1).to(self.device)
        for criterion in self.criteria:
            # A criterion gives one verdict for each row, or one for all.
            verdicts = torch.as_tensor(criterion(ids, None)).flatten().expand(len(self.sequences)).tolist()
            for sequence, stops in zip(self.sequences, verdicts, strict=True):
                if stops and len(sequence.tokens) >= length:
                    sequence.cut(length)

    def _show_preview(self, preview: Preview) -> None:
        if preview.tokens and hasattr(self.streamer, "put_draft"):
            self.streamer.put_draft(value=upload([preview.tokens], HOST))
        if hasattr(self.streamer, "put_canvas"):
            self.streamer.put_canvas(preview.tokens, preview.committed)
