"""The exact methods: check a draft causally, and keep the agreeing run and one more token.

Autoregression is the check of an empty draft.
"""

from torch import Tensor

from .drafting import Draft, make_drafts
from .pacing import Costs, Pacer
from .prefix import MASK
from .rows import Row
from .session import Session


class Speculation:
    """A round checks the last round's drafts, then makes the next ones."""

    def __init__(self, session: Session, drafting: bool) -> None:
        self.session = session
        self.pacer = Pacer(Costs.of(session.engine)) if drafting else None
        self.drafts: dict[Row, Draft] = {}

    def round(self, rows: list[Row]) -> None:
        self._check(rows)
        live = [row for row in rows if row.live]
        self.drafts = {}
        if live and self.pacer and self.pacer.should_draft(len(live)):
            self.drafts = make_drafts(self.session, live, self.pacer.floor(len(live)))
        for row in rows:
            row.guesses = self.drafts[row].tokens if row in self.drafts else []
            row.canvas = [MASK] * len(row.guesses)

    def _check(self, rows: list[Row]) -> None:
        session = self.session
        states = session.read({row: row.context() for row in rows}, {row: row.guesses for row in rows})
        kept = {row: _verify(row, logits) for row, logits in zip(rows, session.logits(states), strict=True)}
        session.keep(kept)
        if self.pacer and (drafts := [self.drafts[row] for row in rows if row in self.drafts]):
            self.pacer.record(
                len(rows),
                steps=max(draft.steps for draft in drafts),
                drafted=sum(len(draft.tokens) for draft in drafts),
                expected=sum(draft.expected for draft in drafts),
                accepted=sum(kept.values()),
            )


def _verify(row: Row, logits: Tensor) -> int:
    """Settle the backbone's picks for as long as the row's draft foresaw them. Returns how much of the draft held.

    logits: [1 + drafted, vocabulary]; entry i is for the token after the first i drafted ones.
    """
    held = 0
    while row.live:
        added = row.accept(row.pick(logits[held]))
        if added != row.guesses[held : held + len(added)]:
            break
        held += len(added)
    return held
