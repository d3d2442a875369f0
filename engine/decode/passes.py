"""One pass of the backbone for many requests: what each gets to read, and the round that it then plays."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..drafters import timing
from ..drafters.timing import TimedPass
from ..model.batch import ForwardOutput, Segment
from .method import DecodingMethod, Engine, Plan
from .sequence import Sequence
from .speculation import Speculation

GUARANTEED_SHARE = 1 / 4
"""The part of each pass's prompt tokens that the oldest unread prompt gets, however many shorter ones there are."""


@dataclass(eq=False)
class Request:
    """A sequence, and what the scheduler knows about it."""

    sequence: Sequence
    method: DecodingMethod[Any] | None  # None if its context is only to be read
    keeps_cache: bool
    number: int  # in the order of arrival
    arrival_step: int  # requests that were added between the same two steps arrived together
    reported: int = 0  # the tokens that the caller has been given
    in_prompt: bool = True  # whether it has yet to read its context, at first or after a preemption
    was_preempted: bool = False
    was_passed_over: bool = False  # whether the last pass read nothing of its prompt

    def plan(self) -> Plan:
        return self.method.plan(self.sequence) if self.method else Plan(self.sequence.context())


class Part(NamedTuple):
    """A request's part in a pass."""

    request: Request
    segment: Segment
    context_tokens: int  # how many tokens of the context the segment starts with
    plays_round: bool  # whether those are the context's last, and the rest of the plan follows them


def divide_pass(plans: dict[Request, Plan], chunk: int) -> list[Part]:
    """Each request's part in the next pass, which reads at most `chunk` tokens of prompts. The oldest comes first."""
    shares = _share_chunk(plans, chunk)
    return [_make_part(request, plan, shares.get(request, chunk)) for request, plan in plans.items()]


def _share_chunk(plans: dict[Request, Plan], chunk: int) -> dict[Request, int]:
    """How many tokens each unread prompt gets.

    The oldest has a guaranteed share, so none starves. The rest goes to the shortest first, so a short request never
    waits for a long prompt. While a later request is being answered, a long prompt gets only a small share, which keeps
    that request's passes quick.
    """
    unread = {request: _count_unread(request, plan) for request, plan in plans.items() if request.in_prompt}
    if not unread:
        return {}
    oldest = next(iter(unread))
    small_share = max(1, int(chunk * GUARANTEED_SHARE))
    shares = dict.fromkeys(unread, 0)
    shares[oldest] = min(unread[oldest], small_share)
    left = chunk - shares[oldest]
    answered = [request for request in plans if not request.in_prompt]
    for request in sorted(unread, key=unread.__getitem__):
        missing = unread[request] - shares[request]
        if missing > left:
            if any(other.arrival_step > oldest.arrival_step for other in answered):
                left = min(left, small_share - shares[request])
            shares[request] += left
            break
        shares[request] += missing
        left -= missing
        answered.append(request)
    return shares


def _count_unread(request: Request, plan: Plan) -> int:
    assert request.sequence.cache
    return len(plan.context) - len(request.sequence.cache.tokens)


def _make_part(request: Request, plan: Plan, most_tokens: int) -> Part:
    cache = request.sequence.cache
    assert cache
    start = len(cache.tokens)
    tokens = plan.context[start : start + most_tokens]
    plays_round = start + len(tokens) == len(plan.context)
    if request.in_prompt:
        request.in_prompt = not plays_round
        request.was_passed_over = not tokens
        if plan.canvas and tokens:  # the canvas waits for the next pass, which then has the shape of all that follow
            plays_round = False
    if not plays_round:
        segment = Segment(cache, tokens)
    elif plan.parents:
        segment = Segment.tree(cache, tokens, plan.tokens, plan.parents)
    else:
        segment = Segment(cache, tokens + plan.tokens, canvas=plan.canvas, noise=plan.noise)
    if tokens and not (cache.pool.tracing or cache.provenance.observed):
        segment.silent = len(tokens) - 1
    return Part(request, segment, len(tokens), plays_round and request.method is not None)


def run_pass(engine: Engine, parts: list[Part]) -> None:
    """Read the parts, let the methods verify them, commit what the methods keep, and let them draft."""
    backend = engine.backend
    read_parts = [part for part in parts if part.segment.tokens]
    started = timing.clock()
    output = backend.forward(backend.batch([part.segment for part in read_parts])) if read_parts else None
    rounds = _states_by_method(parts, output)
    if output and engine.drafter and any(part.segment.cache.provenance.observed for part in read_parts):
        engine.drafter.observe(output)
    seconds = timing.clock() - started
    accepted: dict[Sequence, list[int]] = {}
    for method, hidden in rounds.items():
        if isinstance(method, Speculation):
            method.note_layers(_timed_round(read_parts, method, seconds))
        accepted |= method.verify(hidden)
    if output:
        output.commit([_path(part, accepted) for part in read_parts])
    for part in read_parts:
        if part.request.in_prompt:  # it may sit out many passes, and must not keep this one's tensors meanwhile
            part.segment.cache.detach()
    for method, hidden in rounds.items():
        method.draft_next(list(hidden))


def _timed_round(parts: list[Part], method: Speculation, seconds: float) -> TimedPass | None:
    """Describe a pass for the pacer, unless it also read a prompt, forced tokens, or another method's canvas."""
    if not parts or any(part.request.method is not method or part.context_tokens > 1 for part in parts):
        return None
    rows = sum(len(part.segment.tokens) for part in parts)
    context = sum(len(part.segment.cache.tokens) for part in parts) / len(parts)
    return TimedPass(rows, len(parts), context, seconds)


def _states_by_method(
    parts: list[Part], output: ForwardOutput | None
) -> dict[DecodingMethod[Any], dict[Sequence, Tensor]]:
    """For each sequence that plays a round, the final states from its context's last token on."""
    rounds: dict[DecodingMethod[Any], dict[Sequence, Tensor]] = {}
    segment_index = 0
    for request, segment, context_tokens, plays_round in parts:
        if plays_round and request.method:
            if output and segment.tokens:
                states = output.hidden(segment_index, context_tokens - 1)
            else:  # it has borrowed its whole context
                states = segment.cache.last[-1:]
            rounds.setdefault(request.method, {})[request.sequence] = states
        if segment.tokens:
            segment_index += 1
    return rounds


def _path(part: Part, accepted: dict[Sequence, list[int]]) -> list[int]:
    """The segment's tokens that join the cache: those of the context, and the plan's that were accepted."""
    nodes = accepted.get(part.request.sequence, ())
    return [*range(part.context_tokens), *[part.context_tokens + node for node in nodes]]
