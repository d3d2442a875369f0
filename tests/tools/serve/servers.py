"""A real server on loopback, in a thread of the test's own process."""

import itertools
import json
import socket
import threading
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from helpers import CONFORMANCE, EOS, VOCABULARY, backbone_tokens
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

openai, uvicorn, httpx, _ = map(pytest.importorskip, ("openai", "uvicorn", "httpx", "prometheus_client"))

from diffusion_lfm.tools.serve.access import Access  # noqa: E402
from diffusion_lfm.tools.serve.app import create_app  # noqa: E402
from diffusion_lfm.tools.serve.limits import Limits  # noqa: E402
from prometheus_client.parser import text_string_to_metric_families  # noqa: E402

CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
ENDLESS = {"logit_bias": {str(EOS): -100}}


class Configured:
    """A model as one server sees it: with another tokenizer, and with more in its generation config."""

    def __init__(self, model, tokenizer, **settings):
        self.model = model
        self.tokenizer = tokenizer or model.default_tokenizer()
        self.settings = settings

    def __getattr__(self, name):
        return getattr(self.model, name)

    def default_tokenizer(self):
        return self.tokenizer

    def generation_defaults(self):
        return self.model.generation_defaults() | self.settings


class Served:
    def __init__(self, app, port, key):
        self.server = app.state.server
        self.port = port
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120)
        # The client then checks every body and chunk against the package's own types.
        self.client = connect(port, key or "none", _strict_response_validation=True)

    def chat(self, messages=CHAT, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **{"max_tokens": 12} | options)

    def complete(self, prompt, **options):
        return self.client.completions.create(model="any", prompt=prompt, **options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.labels == labels]
        return sum(sample.value for sample in samples if sample.name == f"diffusion_lfm_{name}")

    def send(self, body, receive_buffer=None):
        return self.post("/v1/chat/completions", {"messages": CHAT} | body, receive_buffer)

    def post(self, route, body, receive_buffer=None):
        """A request on a connection of the test's own, which may leave, or not read."""
        connection = socket.socket()
        data = json.dumps(body).encode()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.connect(("127.0.0.1", self.port))
        head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode()
        connection.sendall(head + data)
        return connection

    def processing(self, processor):
        """Requests get this logits processor."""
        return mock.patch.dict(self.server.preparer.model.settings, logits_processor=[processor])

    @contextmanager
    def recording(self):
        """Yields a list that gets every sequence that reaches the scheduler."""
        sequences = []
        scheduler = self.server.worker.scheduler
        add = scheduler.add

        def record(sequence):
            sequences.append(sequence)
            add(sequence)

        with mock.patch.object(scheduler, "add", record):
            yield sequences

    def prompt_of(self, messages=CHAT, **options):
        """The ids that the model reads for a chat."""
        with self.recording() as sequences:
            self.chat(messages, max_tokens=1, **options)
        return sequences[0].prompt

    @contextmanager
    def rounds_held(self):
        """The scheduler stops before its next round, and plays one for each release of what this yields."""
        gate = threading.Semaphore(0)
        scheduler = self.server.worker.scheduler
        step = scheduler.step
        with mock.patch.object(scheduler, "step", lambda: gate.acquire() and step()):
            try:
                yield gate
            finally:
                gate.release(1 << 16)

    def picking(self, prompt, tokens):
        """After `prompt`, the model picks these tokens, and then the EOS."""

        def script(ids, scores):
            remaining = [*tokens[ids.shape[1] - len(prompt) :], EOS]
            return scores.index_fill(1, torch.tensor(remaining[:1], device=scores.device), 1000)

        return self.processing(script)

    def saying(self, text):
        """The model wants to write `text` and end. Where a grammar forbids that, it is left to itself."""
        spelt, starts = self.server.preparer.spelling.bytes, []

        def script(ids, scores):
            whole = b"".join(spelt[token] for token in ids[0].tolist())
            starts[:] = starts or [whole.rindex(b"assistant\n") + len(b"assistant\n")]
            written = whole[starts[0] :]
            if not text.encode().startswith(written):
                return scores
            rest = text.encode()[len(written) :]
            wanted = [100.0 * len(one) if one and rest.startswith(one) else 0.0 for one in spelt]
            wanted[EOS] = 0.0 if rest else 100.0
            return scores + torch.tensor(wanted, device=scores.device)

        return self.processing(script)


def connect(port, key="none", **options):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, http_client=http, **options
    )


def failing_once(owner, name):
    """The method's next call does its work, and then runs out of memory."""
    method = getattr(owner, name)
    calls = itertools.count()

    def fail(*arguments):
        result = method(*arguments)
        if next(calls) == 0:
            raise MemoryError
        return result

    return mock.patch.object(owner, name, fail)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serve(model, tokenizer=None, key=None, pacing=False, access=None, **limits):
    """Drafts never pay on a tiny model, so with `pacing` they would go untested."""
    access = access or Access((key,) if key else ())
    app = create_app(Configured(model, tokenizer, pacing=pacing), model.engine(), Limits(**limits), access)
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, timeout_graceful_shutdown=5))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        until(lambda: server.started)
        served = Served(app, server.servers[0].sockets[0].getsockname()[1], key)
        with served.http, served.client:
            yield served
    finally:
        server.should_exit = True
        thread.join()


def tokenizer_with(markers, template):
    """The tiny tokenizer, with special tokens in the place of its last ones."""
    data = json.loads((CONFORMANCE / "lfm2" / "tokenizer.json").read_text(encoding="utf-8"))
    bpe = data["model"]
    bpe["vocab"] = {text: token for text, token in bpe["vocab"].items() if token < VOCABULARY - len(markers)}
    bpe["merges"] = bpe["merges"][: -len(markers)]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(data)), chat_template=template)
    tokenizer.add_tokens(markers, special_tokens=True)
    return tokenizer


def chat_ids(tok, messages=CHAT):
    return tok.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


def text_of(tok, tokens):
    return tok.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def backbone_text(model, tok, prompt, count=12, **options):
    return text_of(tok, backbone_tokens(model, prompt, max_new_tokens=count, **options))
