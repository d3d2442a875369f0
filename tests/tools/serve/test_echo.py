"""`echo` and the prompt's log-probabilities, against the backbone's own forward."""

import random

import pytest
import torch
from helpers import EOS, PROMPT, VOCABULARY, on_device
from servers import backbone_text, serve, until


@pytest.fixture(scope="module", params=["llama", "lfm2"])
def served(request, shared_model):
    with serve(shared_model(request.param)) as served:
        yield served


def echo(served, prompt, **fields):
    body = {"prompt": prompt, "echo": True, "max_tokens": 1, "logprobs": 1} | fields
    return served.http.post("/v1/completions", json=body)


def table_of(served, ids):
    return served.server.preparer.model.backbone(on_device([ids])).logits[0].log_softmax(-1).detach().cpu()


def test_every_prompt_token_has_the_backbones_logprob(served):
    rng = random.Random(0)
    prompts = [[rng.choice([EOS, *rng.sample(range(VOCABULARY), 9)]) for _ in range(size)] for size in (1, 2, 33, 150)]
    for _ in range(2):  # The second time, the prompts are among the kept prefixes.
        choices = echo(served, prompts, logprobs=2, repetition_penalty=1.5).json()["choices"]
        for ids, choice in zip(prompts, choices, strict=True):
            table = table_of(served, ids)
            first, *values, _ = choice["logprobs"]["token_logprobs"]
            assert first is None and choice["logprobs"]["top_logprobs"][0] is None
            assert values == pytest.approx(table[torch.arange(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
            best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
            assert best == pytest.approx(table.max(dim=1).values.tolist(), abs=1e-4)


def test_lm_eval_scores_a_continuation_also_where_the_model_would_end(served, tok):
    client = pytest.importorskip("lm_eval.models.openai_completions").LocalCompletionsAPI
    best = int(table_of(served, PROMPT)[-1].argmax())
    for continuation, is_greedy in (([best], True), ([best, EOS, 50], False)):
        ids = PROMPT + continuation
        expected = table_of(served, ids)[torch.arange(len(PROMPT) - 1, len(ids) - 1), continuation].sum().item()
        for bias in ({}, {str(EOS): 100}):
            output = echo(served, [ids], temperature=0, seed=1234, logit_bias=bias).json()
            assert client.parse_logprobs(output, ctxlens=[len(PROMPT)]) == [
                (pytest.approx(expected, abs=1e-4), is_greedy)
            ]


def test_the_text_and_the_offsets_begin_with_the_prompt(served, tok):
    prompt = "Héllo<|im_end|> wörld"
    ids = tok.encode(prompt)
    answer = backbone_text(served.server.preparer.model, tok, ids, 4)
    for choice in echo(served, prompt, max_tokens=4, n=2, temperature=0).json()["choices"]:
        offsets = choice["logprobs"]["text_offset"]
        assert choice["text"] == prompt + answer
        assert offsets[ids.index(EOS)] == prompt.index("<") and offsets[len(ids)] == len(prompt)
    assert echo(served, prompt, max_tokens=4, logprobs=None).json()["choices"][0]["text"] == prompt + answer
    only_prompt = echo(served, prompt, max_tokens=0).json()
    assert only_prompt["choices"][0]["text"] == prompt and only_prompt["usage"]["total_tokens"] == len(ids)
    assert len(only_prompt["choices"][0]["logprobs"]["tokens"]) == len(ids)
    first_event = echo(served, prompt, stream=True).text.partition("\n")[0]
    assert '"text":"H\\u00e9llo<|im_end|> w\\u00f6rld"' in first_event


def test_scoring_reuses_nothing_and_leaves_nothing_to_another_scope(served):
    prompt = [7] * 200
    with served.recording() as sequences:
        for user in ("ann", "bob"):
            echo(served, prompt, user=user, max_tokens=0)
        served.http.post("/v1/completions", json={"prompt": prompt, "user": "eve", "max_tokens": 1})
    assert [sequence.reused for sequence in sequences] == [0, 0, 0]
    assert len({sequence.scope for sequence in sequences}) == 3


def test_a_prompts_logprobs_count_against_the_limits(lfm):
    with serve(lfm, requests_mib=2) as served:
        assert "--requests-mib" in echo(served, [7] * 1000, logprobs=20).text
        assert "limit is 250,000" in echo(served, [7] * 1000, logprobs=20, n=12).text
        assert "prompt is too long" in echo(served, [7] * 3000, max_tokens=0).text
        until(lambda: not served.metric("request_bytes"))
