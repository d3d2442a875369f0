"""Whatever is raised while llguidance calls back comes out as itself."""

import _thread
import itertools
import signal

import pytest
from diffusion_lfm.engine.structure import vocabulary
from diffusion_lfm.engine.structure.callbacks import call_guarded
from diffusion_lfm.engine.structure.matchers import byte_tokenizer
from helpers import tiny_tokenizer
from walks import guide_for, walk

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "boolean"}, "age": {"const": 1}},
    "required": ["name", "age"],
}


@pytest.fixture(autouse=True)
def ctrl_c_is_heard():
    """A shell starts a background job with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("structure", [{"schema": SCHEMA}, {"scaffold": ["A", {"max_tokens": 9, "regex": "ab[cd]ef"}]}])
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError, SystemExit, None], ids=str)
def test_each_call_back_may_fail(structure, error, monkeypatch, capfd):
    """With no `error`, a real SIGINT arrives."""
    encode = vocabulary._encode_as_text

    def failing(stock, text):
        if next(calls) == failing_call:
            if error:
                raise error
            signal.raise_signal(signal.SIGINT)
        return encode(stock, text)

    monkeypatch.setattr(vocabulary, "_encode_as_text", failing)
    tokenizer, handler = tiny_tokenizer(), signal.getsignal(signal.SIGINT)
    calls, failing_call = itertools.count(), 0
    with pytest.raises(error or KeyboardInterrupt):  # while the vocabulary is built
        guide_for(tokenizer, **structure)
    expected = walk(tokenizer, guide_for(tokenizer, **structure)).text

    calls, failing_call = itertools.count(), None
    walk(tokenizer, guide_for(tokenizer, **structure))
    count = next(calls)
    assert count > 1
    for failing_call in range(count):  # noqa: B007
        calls = itertools.count()
        with pytest.raises(error or KeyboardInterrupt):
            walk(tokenizer, guide_for(tokenizer, **structure))
    assert walk(tokenizer, guide_for(tokenizer, **structure)).text == expected
    assert signal.getsignal(signal.SIGINT) is handler and "panicked" not in capfd.readouterr().err


def test_an_interrupt_that_is_pending_when_the_callback_begins(capfd):
    """No Python code runs between the two steps, so the interrupt is first seen on entering the callback."""
    tokenize = byte_tokenizer().tokenize_bytes
    interrupt_then_text = itertools.chain(filter(None, map(_thread.interrupt_main, [signal.SIGINT])), [b"text"])
    with pytest.raises(KeyboardInterrupt):
        call_guarded(list, map(tokenize, interrupt_then_text))
    assert "panicked" not in capfd.readouterr().err
