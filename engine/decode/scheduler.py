"""The one decoding loop. Requests with different options share its passes, and join and leave between rounds."""

import sys
import traceback
from bisect import insort
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

from ..model.cache import KVPool, SequenceCache
from ..spelling import keyword
from .budget import MemoryBudget
from .diffusion import AdapterDiffusion, MergedDiffusion
from .method import Counters, DecodingMethod, Engine, Plan, Preview
from .passes import Request, divide_pass, run_pass
from .prefixes import PrefixCache, answer_endings, checkpoint_lengths, will_read_for
from .sequence import SCRATCH_SLOTS, Sequence
from .speculation import Speculation
from .uniform import UniformDiffusion

MAX_RUNNING = 64

_BY_ARRIVAL = attrgetter("number")


class Progress(NamedTuple):
    """The tokens that a round settled for one sequence. `sequence.finish` says whether they were its last."""

    sequence: Sequence
    tokens: list[int]
    preview: Preview


class Scheduler:
    """Runs up to `max_running` sequences at once, and queues the rest. One thread drives it.

    With `prefixes`, what a sequence has read outlives it, and one that can share a prompt waits until that is read.

    With a `memory_budget` in bytes, a sequence starts only once its prompt fits, and reserves more as its answer grows.
    If memory runs out, the kept prefixes go first. Then the youngest sequence is preempted: it gives up its cache, and
    later reads its text again. The caller should take each sequence's `records` after each step.
    """

    def __init__(
        self,
        engine: Engine,
        pool: KVPool | None = None,
        max_running: int = MAX_RUNNING,
        prefixes: PrefixCache | None = None,
        memory_budget: int | None = None,
    ) -> None:
        self.engine = engine
        self.backend = engine.backend
        self.max_running = max_running
        self.prefixes = prefixes if self.backend.reuses_prefix else None
        self.pool = pool or self.backend.kv_pool()
        self.budget: MemoryBudget | None = None
        if memory_budget is not None:
            with self.pool.lock, self.backend.running():
                self.budget = MemoryBudget(memory_budget, engine.footprint, self.pool, self.prefixes)
        self.counts = Counters()
        self.preemptions = 0
        self._exact = Speculation(engine, self.counts)
        self._approximate = _diffusion_method(engine)(engine, self.counts)
        # Both queues are in the order of arrival.
        self._waiting: list[Request] = []
        self._running: list[Request] = []
        self._may_admit = False  # whether anything has changed that could let a waiting request start
        self._arrivals = 0
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> list[Sequence]:
        return [request.sequence for request in self._waiting]

    def most_tokens(self, sequence: Sequence) -> int:
        """The most tokens of prompt and answer that such a sequence can ever have. Any thread may ask."""
        return self.budget.most_tokens(sequence.options) if self.budget else sys.maxsize

    def add(self, sequence: Sequence, *, keep_cache: bool = False, read_only: bool = False) -> None:
        """Queue a sequence.

        With `keep_cache`, it still has its cache when it leaves, for others to start from. With `read_only`, it leaves
        as soon as its context is read.
        """
        if self.budget and sequence.longest_context > self.most_tokens(sequence):
            new_tokens = keyword("max_new_tokens", sequence.options.max_new_tokens)
            raise ValueError(
                f"{len(sequence.prompt)} prompt tokens plus {new_tokens} exceed "
                f"the {self.most_tokens(sequence)} tokens that fit the memory budget. Lower them, or raise the budget."
            )
        method: DecodingMethod[Any] = self._exact if sequence.options.exact else self._approximate
        self._waiting.append(Request(sequence, None if read_only else method, keep_cache, self._arrivals, self._steps))
        self._arrivals += 1
        self._may_admit = True

    def abort(self, sequence: Sequence) -> None:
        """End a sequence now, and free its place."""
        sequence.finish = sequence.finish or "aborted"
        for request in [request for request in self._waiting if request.sequence is sequence]:
            self._waiting.remove(request)
            self._forget(request)
        with self.pool.lock, self.backend.running():
            for request in [request for request in self._running if request.sequence is sequence]:
                self._retire(request)

    def step(self) -> list[Progress]:
        """Run one pass: a round of every running sequence, and a chunk of the prompts that are still unread.

        If it raises, the running sequences have ended with an error, and the waiting ones can go on.
        """
        with self.pool.lock, self.backend.running():
            try:
                self._admit()
                played = self._run_pass(self._schedule())
            except Exception:
                self._abandon_running()
                raise
            return self._finish_step(played)

    def release_memory(self) -> None:
        """Under a budget, shrink the pool to about what is in use. That takes a copy, so it is for idle moments."""
        if self.budget:
            with self.pool.lock, self.backend.running():
                self.budget.release_idle_memory()

    # Starting requests

    def _admit(self) -> None:
        """Start waiting requests, the oldest first."""
        if not self._may_admit:
            return
        self._may_admit = False
        for request in list(self._waiting):
            if len(self._running) >= self.max_running:
                return
            sequence = request.sequence
            if self.prefixes and self._waits_for_shared_prompt(sequence):
                self._may_admit = True
                continue
            cache = self._open_cache(sequence, sequence.context(), self._known_caches(sequence))
            if self._has_room(sequence, cache, self._running):
                self._start(request, cache)
                continue
            # Later requests may pass this one only while it has to wait for older ones anyway, so it can't starve.
            older = [other for other in self._running if other.number < request.number]
            waits_for_younger = self._has_room(sequence, cache, older)
            cache.release()
            if waits_for_younger:
                return

    def _waits_for_shared_prompt(self, sequence: Sequence) -> bool:
        """A short prompt is read sooner by itself than by a request that has to wait for its turn."""
        is_short = len(sequence.prompt) <= self.backend.chunk
        return any(
            request.in_prompt
            and not (is_short and request.was_passed_over)
            and will_read_for(request.sequence, sequence)
            for request in self._running
        )

    def _known_caches(self, sequence: Sequence) -> list[SequenceCache]:
        """The caches that a new sequence might take a prefix from."""
        caches = [sequence.cache, *(request.sequence.cache for request in self._running)]
        if self.prefixes:
            caches += self.prefixes.caches
        return [cache for cache in caches if cache]

    def _open_cache(self, sequence: Sequence, context: list[int], known: list[SequenceCache]) -> SequenceCache:
        drafter = self.engine.drafter
        observed = bool(drafter and drafter.observes and sequence.options.method == "speculative")
        self._finish_observing(known)
        return self.pool.open(
            context,
            known,
            provenance=self.backend.provenance(len(sequence.prompt), observed),
            expected=sequence.longest_context + SCRATCH_SLOTS,
            checkpoint_lengths=checkpoint_lengths(sequence),
            embeddings=sequence.embeddings,
            scope=sequence.scope,
            message_ends=sequence.message_ends,
        )

    def _finish_observing(self, caches: list[SequenceCache]) -> None:
        """Have the drafter complete its keys in these caches, before another sequence may take a prefix of them."""
        if self.engine.drafter:
            self.engine.drafter.finish_observing(caches)

    def _has_room(self, sequence: Sequence, cache: SequenceCache, beside: list[Request]) -> bool:
        if not (self.budget and sequence.live):
            return True
        return self.budget.has_room(sequence, cache, [request.sequence for request in beside])

    def _start(self, request: Request, cache: SequenceCache) -> None:
        sequence = request.sequence
        sequence.cache = cache
        sequence.sampler.run_on(self.backend)
        if not request.was_preempted:
            sequence.reused = len(cache.tokens)
        self._waiting.remove(request)
        insort(self._running, request, key=_BY_ARRIVAL)
        if not sequence.live:
            return
        end = len(sequence.context())
        self.counts.prefill_tokens += end - len(cache.tokens)
        if self.budget:
            end = sequence.slots_to_draft(end)
            self.budget.make_room_for_state([other.sequence for other in self._running])
            self.budget.make_room_for_slots(end - len(cache.kv_slots))
        cache.lend(end)  # now, so that the pool grows once for all that start together

    # Running a pass

    def _schedule(self) -> dict[Request, Plan]:
        """What each running request wants read. Under a budget, those that are left have the KV slots for it."""
        plans = {}
        for request in list(self._running):
            sequence = request.sequence
            cache = sequence.cache
            if cache is None or not sequence.live:  # without a cache, it has just been preempted
                continue
            plan = request.plan()
            if plan.context[: len(cache.tokens)] != cache.tokens:  # its window has moved on
                sequence.cache = self._open_cache(sequence, plan.context, [cache])
                cache.release()
            if self.budget is None or self._reserve(request, plan, self.budget):
                plans[request] = plan
        return plans

    def _reserve(self, request: Request, plan: Plan, budget: MemoryBudget) -> bool:
        """Get the KV slots for a round and the draft after it. Returns False if the request itself had to give way."""
        cache = request.sequence.cache
        assert cache
        plan_end = len(plan.context) + len(plan.tokens)  # a canvas of random tokens may reach past the answer's end
        end = max(plan_end, request.sequence.slots_to_draft(plan_end + 1))
        if end <= len(cache.kv_slots):
            return True
        while not budget.make_room_for_slots(end - len(cache.kv_slots)) and len(self._running) > 1:
            youngest = self._running[-1]
            self._preempt(youngest)
            if youngest is request:
                return False
        self.pool.reserve(cache, end)
        return True

    def _preempt(self, request: Request) -> None:
        sequence = request.sequence
        self._running.remove(request)
        insort(self._waiting, request, key=_BY_ARRIVAL)
        request.in_prompt = True
        request.was_preempted = True
        if request.method:
            request.method.preempt(sequence)
        _release_cache(sequence)
        self.preemptions += 1
        self._may_admit = True

    def _run_pass(self, plans: dict[Request, Plan]) -> set[Request]:
        """Returns the requests that played a round."""
        parts = divide_pass(plans, self.backend.chunk)
        if any(part.segment.tokens and not part.request.in_prompt for part in parts):  # a prefill counts once
            self.counts.forward_passes += 1
        run_pass(self.engine, parts)
        return {part.request for part in parts if part.plays_round}

    # Ending requests

    def _finish_step(self, played: set[Request]) -> list[Progress]:
        """Report what is new, and retire the requests that have ended."""
        self._steps += 1
        for request in self._running + self._waiting:
            if request.sequence.overdue and request.sequence.live:
                request.sequence.finish = "time"
                self._may_admit = True
        progress = []
        for request in list(self._running):
            live = request.sequence.live
            if request in played or not live:
                progress.append(_report(request))
            if not live or (request.method is None and not request.in_prompt):
                self._retire(request)
        return progress

    def _retire(self, request: Request) -> None:
        sequence = request.sequence
        cache = sequence.cache
        self._running.remove(request)
        self._forget(request)
        if cache and (request.keeps_cache or self.prefixes):
            self._finish_observing([cache])
        if cache and request.keeps_cache:
            cache.trim()
        elif cache and cache.tokens and self.prefixes:
            cache.answer_endings = answer_endings(sequence, cache)
            self.prefixes.keep(cache)
            sequence.cache = None
        else:
            _release_cache(sequence)

    def _forget(self, request: Request) -> None:
        """Drop what a request that leaves has held, beside its cache."""
        sequence = request.sequence
        sequence.sampler.run_on(None)
        if request.method:
            request.method.states.pop(sequence, None)
        if sequence.error:
            _clear_frames(sequence.error)
        self._may_admit = True

    def _abandon_running(self) -> None:
        """After a failed pass, end all that it may have touched, and free the memory, since it may have run out."""
        for request in self._running:
            request.sequence.finish = "error"
            request.sequence.error = RuntimeError("The pass that served this sequence has failed.")
            self._forget(request)
            _release_cache(request.sequence)
        self._running = []
        self._may_admit = True
        if self.prefixes:
            self.prefixes.clear()
        self.pool.shrink()


def _diffusion_method(engine: Engine) -> type[DecodingMethod[Any]]:
    """What `steps` and `threshold` mean for this engine."""
    if engine.backend.beliefs:
        return UniformDiffusion
    return AdapterDiffusion if engine.denoiser else MergedDiffusion


def _report(request: Request) -> Progress:
    sequence = request.sequence
    tokens = sequence.tokens[request.reported :]
    request.reported = len(sequence.tokens)
    preview = request.method.preview(sequence) if request.method and sequence.live else Preview([], [])
    return Progress(sequence, tokens, preview)


def _release_cache(sequence: Sequence) -> None:
    if sequence.cache:
        sequence.cache.release()
    sequence.cache = None


def _clear_frames(error: BaseException) -> None:
    """A sequence's error refers to the frames of its pass, and they to the sequence. Free their tensors now."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        caller: Any = frame
        with suppress(RuntimeError):  # the first frame that is still running can't be cleared, and ends the walk
            while caller:
                next_caller = caller.f_back
                caller.clear()
                caller = next_caller
