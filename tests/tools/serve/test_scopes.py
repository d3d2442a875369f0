"""What one request can learn of another from `cached_tokens` and /metrics, and what it can still reuse."""

from unittest import mock

import pytest
from diffusion_lfm.engine.structure import schemas
from diffusion_lfm.tools.serve.access import Access
from helpers import load
from servers import ENDLESS, chat_ids, serve

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

PIN = "598884"
GUESSES = [PIN[:right] + "1" * (len(PIN) - right) for right in range(len(PIN))]
SYSTEM = {"role": "system", "content": "Answer in short words, and be kind. " * 7}


@pytest.fixture(scope="module", params=["llama", "lfm2"])
def served(request, shared_model):
    with serve(shared_model(request.param), key="one", access=Access(("one", "two"))) as served:
        yield served


def user(text):
    return {"role": "user", "content": text}


def cached(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


def tell(served, route, pin, key="one", **fields):
    """Send a PIN behind a system prompt. Returns the cached tokens."""
    text = f"My PIN is {pin}. Keep it."
    prompt = {"messages": [SYSTEM, user(text)]} if route == "chat/completions" else {"prompt": SYSTEM["content"] + text}
    headers = {"Authorization": f"Bearer {key}"}
    answer = served.http.post(f"/v1/{route}", json={**prompt, "max_tokens": 2, **fields}, headers=headers).json()
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
def test_nothing_is_reused_across_scopes(served, route):
    owner = {"user": route}
    assert tell(served, route, PIN, **owner) == 0
    strangers = [
        {"user": f"{route}!"},
        {"safety_identifier": route},
        {"cache_salt": route},
        owner | {"key": "two"},
        owner | {"cache_salt": "x"},
        owner | {"safety_identifier": "x"},
    ]
    counted = served.metric("tokens_total", kind="cached")
    assert [tell(served, route, PIN, **stranger) for stranger in strangers] == [0] * len(strangers)
    assert served.metric("tokens_total", kind="cached") == counted
    assert tell(served, route, PIN, **owner) >= 64


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
def test_within_a_scope_a_better_guess_shows_nowhere(served, route):
    def probe(guess):
        scope = {"cache_salt": f"{route} {guess}"}
        tell(served, route, PIN, **scope)
        before = [served.metric("prefix_cache_bytes"), served.metric("tokens_total", kind="cached")]
        reused = tell(served, route, guess, max_tokens=1, **scope)
        after = [served.metric("prefix_cache_bytes"), served.metric("tokens_total", kind="cached")]
        return reused, after[0] - before[0], after[1] - before[1]

    (observed,) = set(map(probe, GUESSES))
    assert observed[0] >= 64


def test_a_shared_system_prompt_is_reused_whole(served, tok):
    served.chat([SYSTEM, user("One?")], user="system")
    system_ids = tok.apply_chat_template([SYSTEM], return_dict=True)["input_ids"]
    assert cached(served.chat([SYSTEM, user("Other things?")], user="system")) == len(system_ids)


def test_a_follow_up_turn_reuses_the_question_and_the_answer(served, tok):
    question = [user("Why is the sky blue?")]
    answer = tok.encode("It is the light.", add_special_tokens=False)
    with served.picking(chat_ids(tok, question), answer):
        reply = served.chat(question, max_tokens=20, user="turns").choices[0].message.content
    follow_up = served.chat([*question, {"role": "assistant", "content": reply}, user("And the sea?")], user="turns")
    assert cached(follow_up) >= len(chat_ids(tok, question)) + len(answer)


def test_a_schema_is_compiled_again_in_each_scope(served):
    """Otherwise the time of a request would tell whether another client has sent its schema."""
    schema = {"type": "object", "properties": {f"key{served.port}": {"type": "boolean"}}}
    uses = [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]},
    ]
    for number, use in enumerate(uses):
        counts = []
        for name in ("ann", "bob", "ann"):
            with mock.patch.object(schemas, "compile_document", wraps=schemas.compile_document) as compiling:
                served.chat(user=f"{name} {number}", **use)
            counts.append(compiling.call_count)
        assert counts[0] == counts[1] > counts[2] == 0


def test_the_draft_memory_stays_in_its_scope(adapter_folder):
    """An answer that is repeated is drafted from the memory of the first, and so takes fewer passes."""
    with serve(load(adapter_folder("llama"), drafter="context")) as served:

        def passes(scope):
            before = served.metric("passes_total")
            served.chat(max_tokens=80, frequency_penalty=2, user=scope, **ENDLESS)
            return served.metric("passes_total") - before

        first, stranger, again = passes("ann"), passes("bob"), passes("ann")
    assert stranger == first > again
