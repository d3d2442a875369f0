"""The line of visitors who wait for the one model."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import gradio as gr

if TYPE_CHECKING or __package__:
    from .comparison import Comparison
    from .views import in_visitors_terms, notice, pane, verdict
else:
    from comparison import Comparison
    from views import in_visitors_terms, notice, pane, verdict

REDRAW_SECONDS = 0.1


class Seat(NamedTuple):
    """One tab of one visitor's page. It shows one comparison at a time."""

    visitor: str
    tab: str


class Station:
    """The model, which takes comparisons in turn. The methods run on the server's event loop, and never block it."""

    def __init__(self, model: Any, tokenizer: Any, compiled: bool | None) -> None:
        self.model = model
        self._tokenizer = tokenizer
        self._compiled = compiled
        self._worker = ThreadPoolExecutor(1)
        self._line: dict[Seat, Comparison] = {}  # oldest first

    def stop(self, seat: Seat) -> None:
        if seat in self._line:
            self._line[seat].stopped.set()

    async def watch(self, seat: Seat, comparison: Comparison) -> AsyncGenerator[Any, None]:
        """Yield the status and both panes until the comparison ends. It replaces the seat's earlier one."""
        self.stop(seat)
        self._line.pop(seat, None)  # so that the seat goes to the end of the line
        self._line[seat] = comparison
        job: Future[None] | None = None
        try:
            comparison.check()
            job = self._worker.submit(comparison.run, self.model, self._tokenizer, self._compiled)
            while not job.done() and not comparison.stopped.is_set():
                yield self._page(comparison, notice(self._progress(comparison), "busy"))
                await asyncio.sleep(REDRAW_SECONDS)
            yield self._last_page(seat, comparison, job)
        except (ValueError, TypeError, RuntimeError, ImportError) as error:
            yield notice(in_visitors_terms(str(error)), "error"), "", ""
        finally:  # this also runs when Gradio closes the generator because the visitor has left
            comparison.stopped.set()
            if job:
                job.cancel()
            if self._line.get(seat) is comparison:
                del self._line[seat]

    def _last_page(self, seat: Seat, comparison: Comparison, job: Future[None]) -> Any:
        if self._line.get(seat) is not comparison:
            return gr.skip()  # Gradio sends a handler's last value again when it ends, over the newer answer
        if comparison.stopped.is_set():
            return self._page(comparison, notice("Stopped."))
        job.result()  # raises what the worker raised
        return self._page(comparison, verdict(comparison))

    def _progress(self, comparison: Comparison) -> str:
        if not comparison.started.is_set():
            ahead = list(self._line.values()).index(comparison)
            return f"Waiting for the model, which answers one prompt at a time. Your place in line: {max(ahead, 1)}."
        return "Generating..." if comparison.sides[0].frame.number else "Reading the prompt..."

    def _page(self, comparison: Comparison, status: str) -> tuple[str, ...]:
        panes = [pane(side, comparison.max_new_tokens, self._tokenizer) for side in comparison.sides]
        return status, panes[0], "".join(panes[1:])
