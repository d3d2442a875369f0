"""Liquid's block-diffusion sampler: its recorded runs, its distribution, and what generate() promises for it."""

import json
from collections import Counter

import pytest
import torch
from diffusion_lfm.engine.backends.beliefs import Transition, weigh_choices
from diffusion_lfm.engine.decode.prefixes import PrefixCache
from diffusion_lfm.engine.decode.scheduler import Scheduler
from diffusion_lfm.engine.decode.uniform import NoisyBlock, scheduled_step
from helpers import CONFORMANCE, PATHS, PROMPT, ROOT, Collector, batch, load, new_tokens, rows_of, run
from safetensors.torch import load_file
from scheduling import finish, sequence_for
from transformers import GenerationConfig, pipeline

FOLDER = CONFORMANCE / "lfm2_diffusion"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
BLOCK = 8
VOCABULARY = 384
ENDLESS = {"eos_token_id": []}


@pytest.fixture(scope="module")
def liquid():
    return load(ROOT, base_model=FOLDER)


def engine_on(model, path):
    engine = model.engine(**PATHS[path])
    assert engine.backend.name == path
    return engine


def start_blocks_with(monkeypatch, canvases):
    remaining = iter(canvases)
    monkeypatch.setattr(NoisyBlock, "of_random_tokens", lambda *_: NoisyBlock(next(remaining), list(range(BLOCK))))


def posterior(scores, temperature, current, transition):
    """The distribution of a position's new token, from the mixture that is really drawn from."""
    belief = (scores[:VOCABULARY].double() / temperature).softmax(0)
    choices = weigh_choices(transition, float(belief[current]), VOCABULARY)
    weights = choices.from_belief * belief + choices.from_uniform / VOCABULARY
    weights[current] += choices.keep
    return weights / weights.sum()


def distance(counts, expected):
    """The total-variation distance between two sets of counts."""
    shares = [{token: count / sum(side.values()) for token, count in side.items()} for side in (counts, expected)]
    return sum(abs(shares[0].get(token, 0) - shares[1].get(token, 0)) for token in {*counts, *expected}) / 2


@pytest.mark.parametrize("steps", [4, 8, 32])
def test_the_schedules_are_liquids_presets(steps):
    schedule = [scheduled_step(index, steps) for index in range(steps)]
    expected = EXPECTED["schedules"][f"nfe{steps}"]
    assert [step.transition.alpha for step in schedule] == pytest.approx(expected["alpha"], abs=1e-4)
    assert [step.transition.next_alpha for step in schedule] == pytest.approx(expected["alpha_next"], abs=1e-4)
    assert [step.sigma for step in schedule] == pytest.approx(expected["sigma"], abs=1e-4)
    assert [step.temperature for step in schedule] == pytest.approx(expected["temperature"], abs=1e-4)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("number", range(len(EXPECTED["traces"])))
def test_the_recorded_canvases_replay(liquid, path, number, monkeypatch):
    trace = EXPECTED["traces"][number]
    all_logits = load_file(FOLDER / "logits.safetensors")[f"logits.{number}"].flatten(0, 1)
    steps = list(zip((step for block in trace["blocks"] for step in block), all_logits, strict=True))

    def redraw(scores, temperature, cutoffs, canvas, transition, draws):
        step, logits = steps.pop(0)
        assert canvas == step["canvas"]
        scores = scores.cpu()
        assert (scores[:, :VOCABULARY] - logits).abs().max() < 5e-3
        for position, current in enumerate(canvas):
            probabilities = posterior(scores[position], temperature, current, transition)
            top = probabilities[step["top_ids"][position]].tolist()
            assert top == pytest.approx(step["top_probs"][position], abs=1e-3)
            assert float(probabilities[current]) == pytest.approx(step["current_probs"][position], abs=1e-3)
        return step["drawn"]

    monkeypatch.setattr(engine_on(liquid, path).backend.beliefs, "redraw", redraw)
    start_blocks_with(monkeypatch, [block[0]["canvas"] for block in trace["blocks"]])
    options = {name: trace[name] for name in ("max_new_tokens", "eos_token_id")}
    tokens = new_tokens(liquid, trace["prompt"], steps=4, **options, **PATHS[path])
    assert not steps
    stopped_early = len(trace["tokens"]) < trace["max_new_tokens"]
    assert tokens == trace["tokens"] + ([trace["eos_token_id"]] if stopped_early else [])


@pytest.mark.parametrize("path", PATHS)
def test_one_step_with_top_k_1_is_fixed_by_its_canvases(liquid, path, monkeypatch):
    case = EXPECTED["one_step"]
    start_blocks_with(monkeypatch, case["canvases"])
    assert new_tokens(liquid, case["prompt"], steps=1, top_k=1, **PATHS[path]) == case["tokens"]


def test_the_first_two_tokens_have_liquids_distribution(liquid):
    case = EXPECTED["distribution"]
    answers = []
    for seed in range(4):
        output = run(liquid, case["prompt"], steps=4, max_new_tokens=2, num_return_sequences=250, seed=seed, **ENDLESS)
        answers += output.sequences[:, -2:].tolist()
    for name, tokens in zip(("first", "second"), zip(*answers, strict=True), strict=True):
        assert distance(Counter(map(str, tokens)), case[name]) < case["limit"]


@pytest.mark.parametrize("path", ["tuned", "compiled"])
@pytest.mark.parametrize("transition", [Transition(0.08, 0.2), Transition(0.44, 0.999), Transition(0.5, 1.0)])
def test_a_position_draws_by_the_published_formula(liquid, path, transition):
    backend = engine_on(liquid, path).backend
    runs = 4000
    current = 7
    scores = torch.full((VOCABULARY,), -3.0)
    scores[[current, 20, 383]] = torch.tensor([-1.5, 2.0, 1.5])
    with backend.running():
        rows = scores.expand(runs, -1).to(backend.device)
        tokens = backend.beliefs.redraw(rows, 0.5, {}, [current] * runs, transition, list(range(runs)))

    alpha, next_alpha = transition
    is_current = torch.arange(VOCABULARY) == current
    noised = alpha / next_alpha * is_current + (1 - alpha / next_alpha) / VOCABULARY
    expected = noised * (next_alpha * (scores / 0.5).softmax(0) + (1 - next_alpha) / VOCABULARY)
    for token in (current, 20, 383):
        assert tokens.count(token) / runs == pytest.approx(float(expected[token] / expected.sum()), abs=0.025)
    assert max(tokens) < VOCABULARY


@pytest.mark.parametrize(
    "options", [{}, {"steps": 4}, {"steps": 3, "top_k": 20, "top_p": 0.9}, {"typical_p": 0.6, "min_p": 0.05}]
)
def test_cached_equals_uncached(liquid, options):
    answers = [new_tokens(liquid, seed=3, max_new_tokens=21, **options, **path) for path in PATHS.values()]
    assert answers[0] == answers[1] == answers[2] != new_tokens(liquid, seed=4, max_new_tokens=21, **options)


@pytest.mark.cpu
def test_a_row_is_the_same_alone_and_in_a_batch(liquid):
    prompts = [PROMPT, [1], PROMPT * 90, [9, 5, 300]]  # the long one makes the rows' steps fall out of line
    inputs = batch(prompts)
    output = liquid.generate(**inputs, seed=[0, 1, 2, 3], max_new_tokens=30, return_dict_in_generate=True)
    assert output.stats["path"] == "compiled"
    alone = [new_tokens(liquid, prompt, seed=seed, max_new_tokens=30) for seed, prompt in enumerate(prompts)]
    assert rows_of(output, inputs) == alone


def test_a_finished_block_is_read_with_the_next_blocks_first_step(liquid, monkeypatch):
    backend = liquid.engine().backend
    forward = backend.forward
    rows = []
    monkeypatch.setattr(backend, "forward", lambda batch: rows.append(len(batch.segments[0].tokens)) or forward(batch))
    stats = run(liquid, steps=2, max_new_tokens=3 * BLOCK, **ENDLESS).stats
    assert rows == [len(PROMPT), BLOCK, BLOCK, 2 * BLOCK, BLOCK, 2 * BLOCK, BLOCK]
    assert (stats["denoising_steps"], stats["drafter"]) == (6, None)
    assert run(liquid, max_new_tokens=1).stats["denoising_steps"] == 8


def test_a_shorter_answer_is_a_prefix_and_torchs_seed_repeats_one(liquid):
    whole = new_tokens(liquid, seed=1, **ENDLESS)
    assert [new_tokens(liquid, seed=1, max_new_tokens=count, **ENDLESS) for count in (1, 11)] == [whole[:1], whole[:11]]
    answers = []
    for seed in (5, 5, 6):
        torch.manual_seed(seed)
        answers.append(new_tokens(liquid))
    assert answers[0] == answers[1] != answers[2]


def test_it_streams_block_by_block_and_shows_each_canvas(liquid):
    streamer = Collector()
    canvases = []
    streamer.put_canvas = lambda tokens, committed: canvases.append((len(tokens), any(committed)))
    tokens = new_tokens(liquid, steps=3, seed=0, max_new_tokens=20, streamer=streamer, **ENDLESS)
    assert streamer.tokens == tokens
    assert [len(piece) for piece in streamer.puts[1:]] == [8, 8, 4]
    assert canvases == [(size, False) for size in (8, 8, 0, 8, 8, 0, 4, 4)]


def test_a_streamer_sees_how_far_a_long_prompt_is_read(liquid, monkeypatch):
    monkeypatch.setattr(liquid.engine().backend, "chunk", 16)
    streamer = Collector()
    reports = []
    streamer.put_progress = lambda read, total: reports.append((read, total))
    run(liquid, PROMPT * 5, streamer=streamer, max_new_tokens=1)
    assert reports == [(16, 35), (32, 35)]


def test_an_eos_or_a_stop_string_ends_the_answer_inside_a_block(liquid):
    tokenizer = liquid.default_tokenizer()
    whole = new_tokens(liquid, seed=0, **ENDLESS)
    texts = [tokenizer.decode([token]) for token in whole]
    end = next(n for n in range(1, len(whole)) if texts[n].isascii() and texts[n] not in "".join(texts[:n]))
    assert (end + 1) % BLOCK
    for options in ({"eos_token_id": whole[end]}, {"stop_strings": [texts[end]]}):
        output = run(liquid, seed=0, **options)
        assert output.sequences[0, len(PROMPT) :].tolist() == whole[: end + 1]
        assert output.finish_reasons == ["stop"]


@pytest.mark.parametrize("path", ["tuned", "compiled"])
def test_biases_and_a_least_length_hold_in_the_answer(liquid, path):
    options = {"seed": 0, **PATHS[path]}
    ((commonest, _),) = Counter(new_tokens(liquid, **options)).most_common(1)
    assert commonest not in new_tokens(liquid, suppress_tokens=[commonest], **options)
    assert new_tokens(liquid, logit_bias={9: 100}, **options) == [9] * 24
    assert new_tokens(liquid, logit_bias={9: 100}, eos_token_id=9, min_new_tokens=11, **options).index(9) == 11


def test_past_key_values_spare_the_prefix_and_keep_the_text(liquid):
    first = run(liquid, seed=0, **ENDLESS)
    read = len(PROMPT) + 2 * BLOCK  # the last block has not been read as clean text
    for prompt in ([*first.sequences[0].tolist(), 5, 6], first.sequences[0, :read].tolist()):
        second = run(liquid, prompt, seed=1, past_key_values=first.past_key_values)
        assert second.stats["prefill_tokens"] == len(prompt) - read
        assert torch.equal(second.sequences, run(liquid, prompt, seed=1).sequences)


def test_best_of_returns_the_likeliest_of_different_candidates(liquid):
    output = run(liquid, best_of=4, seed=0, max_new_tokens=6, **ENDLESS)
    assert len(set(output.candidates)) == len(set(output.scores)) == 4
    best = output.candidates[output.scores.index(max(output.scores))]
    assert liquid.default_tokenizer().decode(output.sequences[0, len(PROMPT) :]) == best


@pytest.mark.cpu
def test_preemption_and_other_step_counts_leave_a_sequences_text_alone(liquid):
    def sequences():
        options = {"method": None, "max_new_tokens": 220, **ENDLESS}
        return [sequence_for(liquid, [1, 10 + seed], seed=seed, steps=2 + seed, **options) for seed in range(3)]

    engine = liquid.engine()
    scheduler = Scheduler(engine, prefixes=PrefixCache(1 << 20), memory_budget=290_000)
    together = sequences()
    finish(scheduler, *together)
    assert scheduler.preemptions
    assert [each.tokens for each in together] == [finish(Scheduler(engine), each).tokens for each in sequences()]


@pytest.mark.parametrize("path", ["tuned", "compiled"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_reported(liquid, path, value, monkeypatch):
    backend = engine_on(liquid, path).backend
    logits = backend.logits
    column = torch.tensor([5], device=backend.device)
    monkeypatch.setattr(backend, "logits", lambda hidden: logits(hidden).index_fill(1, column, value))
    with pytest.raises(RuntimeError, match="non-finite logits"):
        run(liquid, **PATHS[path])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"do_sample": False}, "always samples"),
        ({"generation_config": GenerationConfig(do_sample=False)}, "always samples"),
        ({"temperature": 0}, "can't decode greedily"),
        ({"temperature": 0.7}, "schedule sets the temperature"),
        ({"method": "speculative"}, "neither verifies drafts"),
        ({"method": "autoregressive"}, "predicts no next token"),
        ({"threshold": 0.5}, "redraws every position"),
        ({"remask_low_conf": 0.5}, "redraws every position"),
        ({"block_size": 4}, "trained on blocks of 8"),
        ({"prefix_window": 0}, "whole text"),
        ({"json_schema": {}}, "whole block at once"),
        ({"scaffold": "a"}, "whole block at once"),
        ({"repetition_penalty": 1.2}, "whole block at once"),
        ({"no_repeat_ngram_size": 2}, "whole block at once"),
        ({"bad_words_ids": [[5]]}, "whole block at once"),
        ({"logits_processor": [lambda ids, scores: scores]}, "whole block at once"),
        ({"output_logits": True}, "several steps"),
    ],
)
def test_senseless_options_are_refused_with_the_reason(liquid, options, reason):
    with pytest.raises(ValueError, match=reason):
        run(liquid, **options)


def test_drafts_are_refused(liquid):
    with pytest.raises(ValueError, match="drafts"):
        liquid.draft(PROMPT)
    with pytest.raises(ValueError, match="drafts"):
        load(ROOT, base_model=FOLDER, drafter="context")


def test_options_that_change_nothing_pass(liquid):
    neutral = {
        "do_sample": True,
        "method": "steps",
        "block_size": BLOCK,
        "repetition_penalty": 1.0,
        "temperature": None,
    }
    neutral |= {"logits_processor": [], "output_scores": False, "prefix_window": None, "bad_words_ids": []}
    assert new_tokens(liquid, seed=0, **neutral) == new_tokens(liquid, seed=0)


def test_a_pipeline_runs_it_in_spite_of_its_default_temperature(liquid):
    tokenizer = liquid.default_tokenizer()
    generator = pipeline("text-generation", liquid, tokenizer=tokenizer)
    (result,) = generator("Hi", max_new_tokens=12, seed=0, return_tensors=True)
    prompt = tokenizer.encode("Hi")
    assert result["generated_token_ids"] == prompt + new_tokens(liquid, prompt, max_new_tokens=12, seed=0)
