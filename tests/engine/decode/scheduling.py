"""Short ways to make sequences as a server does, and to run them."""

from diffusion_lfm.engine.conventions import request_options
from diffusion_lfm.engine.decode.sequence import Sequence
from diffusion_lfm.engine.structure.guides import make_guide


def sequence_for(model, prompt, scope=None, message_ends=(), seed=0, **keywords):
    options = request_options(model, len(prompt), **{"method": "speculative", "max_new_tokens": 4} | keywords)
    guide = make_guide(None, options.scaffold, model.default_tokenizer(), options.eos_token_id, model.limits.vocab_size)
    return Sequence(list(prompt), options, options.sampler(seed), guide, scope=scope, message_ends=message_ends)


def finish(scheduler, *sequences):
    """Run until the scheduler is idle. Returns the last of the sequences."""
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler.busy:
        scheduler.step()
    assert not any(sequence.error for sequence in sequences)
    return sequences[-1] if sequences else None
