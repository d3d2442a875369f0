"""The noise that sampling adds to scores: standard Gumbel, and a pure function of a key, a position and a token.

A sequence has one *key*. With a position it gives a *draw*, and with a token the draw gives the noise, by two nested
SplitMix64 generators. Nothing is stored, so a drafter can ask for any few tokens' noise. The native engine computes the
same in `csrc/noise.h`. Keys and draws are signed 64-bit integers, as a tensor holds them.
"""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .batch import upload

_ALL_BITS = (1 << 64) - 1
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_LAST_SHIFT = 31
"""SplitMix64's constants. A round has a shift and a multiplier."""

_UNIFORM_BITS = 52
"""The noise takes this many random bits, and so lies between -3.7 and 36.8."""


def noise_key(seed: int, stream: int = 0) -> int:
    """Return a sequence's key. `stream` tells apart the sequences that share a seed."""
    digest = hashlib.blake2b(f"{seed} {stream}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def draw_at(key: int, position: int) -> int:
    return _signed(_split_mix(key, position))


def gumbel(draw: int, token: int) -> float:
    """Return one token's noise, before it is rounded to fp32."""
    uniform = ((_split_mix(draw, token) >> (64 - _UNIFORM_BITS)) + 0.5) * 2.0**-_UNIFORM_BITS
    return -math.log(-math.log(uniform))


def gumbel_tensor(draws: Tensor, tokens: Tensor) -> Tensor:
    """Return the noise in fp32, for int64 draws and tokens that broadcast together.

    Apple's GPUs have no fp64, so there its last bits may differ.
    """
    dtype = torch.float32 if draws.device.type == "mps" else torch.float64
    bits = draws + (tokens + 1) * _signed(_STEP)
    for shift, multiplier in _ROUNDS:
        bits ^= _shift_right(bits, shift)
        bits *= _signed(multiplier)
    bits ^= _shift_right(bits, _LAST_SHIFT)
    # The uniform number's distance below 1 decides the upper tail, and even fp32 holds that finely.
    distance = _shift_right(~bits, 64 - _UNIFORM_BITS).to(dtype).add_(0.5).mul_(2.0**-_UNIFORM_BITS)
    distance.clamp_max_(1 - torch.finfo(dtype).eps / 2)
    return distance.neg_().log1p_().neg_().log_().neg_().float()


def gumbel_rows(key: int, positions: Sequence[int], vocab_size: int, device: torch.device) -> Tensor:
    """Return the noise [positions, vocabulary] of all tokens."""
    draws = upload([[draw_at(key, position)] for position in positions], device)
    return gumbel_tensor(draws, torch.arange(vocab_size, device=device))


def _split_mix(seed: int, index: int) -> int:
    """Return output number `index` of the generator that starts at `seed`."""
    bits = (seed + (index + 1) * _STEP) & _ALL_BITS
    for shift, multiplier in _ROUNDS:
        bits = ((bits ^ (bits >> shift)) * multiplier) & _ALL_BITS
    return bits ^ (bits >> _LAST_SHIFT)


def _signed(bits: int) -> int:
    return bits - (1 << 64) if bits >> 63 else bits


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """Shift in zeros, where torch would copy the sign."""
    return (bits >> count).bitwise_and_(_ALL_BITS >> count)
