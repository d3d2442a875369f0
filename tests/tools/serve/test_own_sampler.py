"""Serving Liquid's block-diffusion checkpoint, whose own schedule decides the temperature."""

import pytest
from helpers import CONFORMANCE, ROOT, load, new_tokens
from servers import chat_ids, openai, serve, text_of


@pytest.fixture(scope="module")
def liquid():
    return load(ROOT, base_model=CONFORMANCE / "lfm2_diffusion")


@pytest.fixture(scope="module")
def served(liquid):
    with serve(liquid) as server:
        yield server


def expected(liquid, **options):
    tokenizer = liquid.default_tokenizer()
    return text_of(tokenizer, new_tokens(liquid, chat_ids(tokenizer), seed=1, max_new_tokens=20, **options))


@pytest.mark.parametrize("habit", [{}, {"temperature": 0}, {"temperature": 1.5, "frequency_penalty": 0, "top_p": 1}])
def test_a_clients_temperature_changes_nothing(liquid, served, habit):
    assert served.chat(seed=1, max_tokens=20, **habit).choices[0].message.content == expected(liquid)


def test_it_streams_and_takes_a_cutoff(liquid, served):
    chunks = served.chat(seed=1, max_tokens=20, top_p=0.5, stream=True)
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices]
    assert "".join(pieces) == expected(liquid, top_p=0.5) != expected(liquid)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"response_format": {"type": "json_object"}}, "whole block at once"),
        ({"frequency_penalty": 1}, "whole block at once"),
        ({"logprobs": True}, "several steps"),
    ],
)
def test_senseless_requests_are_refused(served, options, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        served.chat(**options)
