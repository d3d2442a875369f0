"""Pacing on simulated machines, whose passes cost something else than the backend estimates."""

import math
from random import Random

import pytest
from diffusion_lfm.engine.backends.base import PassCosts
from diffusion_lfm.engine.backends.native.backend import NativeBackend
from diffusion_lfm.engine.drafters import timing
from diffusion_lfm.engine.drafters.pacing import DraftCosts, Ledger, Pacer
from diffusion_lfm.engine.drafters.timing import TimedPass, Timings
from helpers import PROMPT, load, run

ESTIMATE = PassCosts.estimate(near=0.01, sweep=0.14, far=0.12)
MACHINES = {
    "cheap rows": PassCosts(((1, 1.0), (32, 1.3))),
    "dear rows": PassCosts(((1, 1.0), (32, 15.0))),
    "no free rows": PassCosts(((1, 1.0), (32, 31.0))),
    "a cliff": PassCosts(((1, 1.0), (4, 1.03), (5, 1.7), (32, 4.0))),
}
GOOD = [0.7, 0.5, 0.35, 0.25, 0.2, 0.16, 0.13, 0.11, 0.1, 0.09, 0.08, 0.07]
USELESS = [0.02]


class Machine:
    """It plays requests as the decoder does, on a clock of its own."""

    def __init__(self, monkeypatch, costs, learns=True, estimate=ESTIMATE):
        monkeypatch.setattr(timing, "clock", lambda: self.now)
        self.costs = costs
        self.estimate = estimate
        self.timings = Timings(estimate) if learns else None
        self.ledger = Ledger()
        self.rng = Random(0)
        self.now = 0.0
        self.slowdown = self.quiet

    def quiet(self):
        """A few per cent of jitter, and now and then an interruption."""
        return self.rng.lognormvariate(0, 0.03) * (5 if self.rng.random() < 0.02 else 1)

    def speed(self, requests, chances=GOOD, drafting=0.1, rounds=50, sequences=1, context=100, honesty=1.0):
        """The expected speed over plain decoding. Only the share `honesty` of the promised tokens holds."""
        tokens = cost = 0
        for _ in range(requests):
            pacer = Pacer(self.estimate, DraftCosts(drafting, rows=1), self.timings, self.ledger)
            for _ in range(rounds):
                kept = []
                drafts = pacer.should_draft(sequences)
                if drafts:
                    with pacer.working():
                        self.now += drafting * self.slowdown()
                    cost += drafting
                    ease = self.rng.uniform(0.5, 1.3)
                    offered = [chance * ease * self.rng.uniform(0.9, 1) for chance in chances * sequences]
                    offered = [chance for chance in offered if chance > pacer.floor(sequences)]
                    least = pacer.choose_cut(sequences, offered)
                    kept = [chance for chance in offered if chance >= least]
                rows = sequences + len(kept)
                pacer.note_pass(TimedPass(rows, sequences, context, self.costs.full_pass(rows) * self.slowdown()))
                if drafts:
                    pacer.record(sequences, 0, kept, sum(self.rng.random() < honesty * chance for chance in kept))
                cost += self.costs.full_pass(rows)
                tokens += sequences + honesty * sum(kept)
        return tokens / sequences * self.costs.full_pass(sequences) / cost


def informed_speed(monkeypatch, costs, **options):
    """Of a pacer that is told the true costs."""
    return Machine(monkeypatch, costs, learns=False, estimate=costs).speed(8, **options)


@pytest.mark.parametrize("name", MACHINES)
def test_it_soon_paces_as_if_it_knew_the_machine(monkeypatch, name):
    wanted = informed_speed(monkeypatch, MACHINES[name])
    machine = Machine(monkeypatch, MACHINES[name])
    machine.speed(3)
    assert machine.speed(8) > 0.96 * wanted


def test_it_tries_sizes_that_its_costs_advise_against(monkeypatch):
    wanted = informed_speed(monkeypatch, MACHINES["cheap rows"])
    machine = Machine(monkeypatch, MACHINES["cheap rows"], estimate=MACHINES["no free rows"])
    machine.speed(16)
    assert machine.speed(8) > 0.9 * wanted


@pytest.mark.parametrize("neighbour", ["erratic", "in spells", "takes a core"])
def test_a_start_beside_a_busy_process_costs_nothing_later(monkeypatch, neighbour):
    wanted = informed_speed(monkeypatch, ESTIMATE)
    machine = Machine(monkeypatch, MACHINES["dear rows"] if neighbour == "takes a core" else ESTIMATE)
    if neighbour == "erratic":
        machine.slowdown = lambda: 1 + machine.rng.expovariate(0.5)
    elif neighbour == "in spells":
        machine.slowdown = lambda: 3 + 2 * math.copysign(1, math.sin(machine.now))
    assert machine.speed(6) > (0.97 if neighbour == "takes a core" else 0.93 * wanted)
    machine.costs = ESTIMATE
    machine.slowdown = machine.quiet
    machine.speed(5)
    assert machine.speed(8) > 0.97 * wanted


def test_it_follows_a_growing_context(monkeypatch):
    wanted = informed_speed(monkeypatch, MACHINES["dear rows"])
    machine = Machine(monkeypatch, MACHINES["cheap rows"])
    machine.speed(6)
    machine.costs = MACHINES["dear rows"]
    machine.speed(2, context=8000)
    assert machine.speed(4, context=8000) > 0.95 * wanted


@pytest.mark.parametrize("name", MACHINES)
@pytest.mark.parametrize(
    "workload",
    [
        {"chances": USELESS, "drafting": 0.6},
        {"chances": USELESS, "drafting": 0.02},
        {"honesty": 0.0},
        {"sequences": 8},
    ],
    ids=["dear and useless", "cheap and useless", "sure and wrong", "a batch"],
)
def test_no_drafter_loses_much_even_in_short_requests(monkeypatch, name, workload):
    assert Machine(monkeypatch, MACHINES[name]).speed(50, rounds=12, **workload) > 0.97


@pytest.mark.cpu
def test_the_clock_steers_drafts_only_where_the_text_cannot_change(adapter_folder, monkeypatch):
    """Here every row takes as long as a whole pass."""
    now = [0.0]
    forward = NativeBackend.forward

    def slow_forward(self, batch, probe=None):
        now[0] += sum(len(segment.tokens) for segment in batch.segments)
        return forward(self, batch, probe)

    model = load(adapter_folder("lfm2"))
    options = {"max_new_tokens": 150, "eos_token_id": [], "temperature": 0.2, "seed": 0}
    untimed = run(model, PROMPT * 3, **options)
    for engine in (model.engine(), model.engine(compile=False)):
        engine.backend.backbone.large = True
    monkeypatch.setattr(timing, "clock", lambda: now[0])
    monkeypatch.setattr(NativeBackend, "forward", slow_forward)
    timed = run(model, PROMPT * 3, **options)
    assert timed.sequences.tolist() == untimed.sequences.tolist()
    assert timed.stats["drafted"] < untimed.stats["drafted"] / 2
    assert model.engine().drafter.timings.costs.full_pass(3) == pytest.approx(3, rel=0.2)
    run(model, compile=False)
    assert model.engine(compile=False).drafter.timings is None
