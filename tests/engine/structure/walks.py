"""Driving a guide with no model."""

import random
from dataclasses import dataclass

from diffusion_lfm.engine.structure.base import Guide
from diffusion_lfm.engine.structure.guides import make_guide
from diffusion_lfm.engine.structure.scaffold import parse_scaffold
from helpers import EOS, VOCABULARY


@dataclass
class Walk:
    text: str
    finish: str
    guide: Guide


def guide_for(tok, schema=None, scaffold=None):
    return make_guide(schema, None if scaffold is None else parse_scaffold(scaffold), tok, (EOS,), VOCABULARY)


def walk(tok, guide, room=80, seed=0):
    """Pick allowed tokens at random, with a taste for those that move JSON on."""
    rng, guide = random.Random(seed), guide.copy()
    closers = tok.convert_tokens_to_ids(list('"]},'))
    tokens = guide.start(room)
    while not guide.done and len(tokens) < room:
        allowed = (~guide.forbidden()).nonzero().flatten().tolist()
        moving = [token for token in closers if token in allowed]
        picked, forced = guide.advance(
            rng.choice(moving if moving and rng.random() < 0.3 else allowed), room - len(tokens)
        )
        tokens += picked + forced
    finish = "length" if not guide.done or len(tokens) > room else "stop" if guide.is_valid() else "invalid"
    return Walk(tok.decode(tokens[:room], skip_special_tokens=True), finish, guide)


def answers(tok, schema, room=80, count=6):
    """Texts from several walks, all of which must finish valid."""
    guide = guide_for(tok, schema)
    walks = [walk(tok, guide, room, seed) for seed in range(count)]
    assert [one.finish for one in walks] == ["stop"] * count, [one.text for one in walks]
    return [one.text for one in walks]


def allows(tok, schema, text):
    grammar = guide_for(tok, schema).grammar
    tokens = [*tok.encode(text, add_special_tokens=False), EOS]
    return grammar.matcher.validate_tokens(tokens) == len(tokens)
