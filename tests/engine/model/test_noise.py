import ctypes
import subprocess

import numpy as np
import pytest
import torch
from diffusion_lfm.engine.backends.native.build import FOLDER, compiler
from diffusion_lfm.engine.model.noise import _split_mix, draw_at, gumbel, gumbel_rows, noise_key
from scipy import stats

CPU = torch.device("cpu")
VOCABULARY = 128_256
PROBE = """
#include "noise.h"
__attribute__((visibility("default"))) int64_t probe(int64_t key, int64_t position, int64_t width, const float *scores,
                                                     float *noise) {
    for (int64_t token = 0; token < width; token++) noise[token] = gumbel(draw_at(key, position), token);
    return noisy_argmax(scores, width, draw_at(key, position));
}
"""


def test_the_bits_are_those_of_the_published_generator():
    assert [_split_mix(1234567, index) for index in range(2)] == [6457827717110365317, 3203168211198807973]


def test_the_noise_is_gumbel_into_its_far_tail_and_independent():
    noise = gumbel_rows(noise_key(0), range(32), VOCABULARY, CPU).double().numpy()
    assert stats.kstest(noise[0], "gumbel_r").pvalue > 0.001
    # The best of a whole vocabulary is Gumbel again, which only a sound tail gives.
    assert stats.kstest(noise.max(axis=1) - np.log(VOCABULARY), "gumbel_r").pvalue > 0.001
    tail = noise[noise > 8] - 8
    assert stats.kstest(tail, "expon").pvalue > 0.001 and len(set(tail)) > 0.99 * len(tail)
    neighbours = [gumbel_rows(noise_key(*pair), [0], VOCABULARY, CPU)[0].numpy() for pair in ((1, 0), (0, 1))]
    correlations = np.corrcoef([*noise[:8], *neighbours, np.roll(noise[0], 1), np.roll(noise[1], 1)])
    assert np.abs(np.triu(correlations, 1)).max() < 4.5 / VOCABULARY**0.5


@pytest.mark.cpu
@pytest.mark.parametrize("flags", [(), ("-DPORTABLE", "-O1")], ids=["native", "portable"])
def test_c_torch_and_python_give_the_same_noise_and_the_same_winner(tmp_path, flags):
    (tmp_path / "probe.c").write_text(PROBE)
    library = tmp_path / "probe.so"
    command = [*compiler().command, *flags, f"-I{FOLDER}", "-shared", "-fPIC", tmp_path / "probe.c", "-o", library]
    subprocess.run(command, check=True)
    probe = ctypes.CDLL(str(library)).probe
    probe.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    generator = torch.Generator().manual_seed(0)
    for position, width in enumerate([VOCABULARY, *range(1, 700, 7)]):
        key = noise_key(width)
        scores = torch.randn(width, generator=generator) * (position % 5)
        scores[1:][torch.rand(width - 1, generator=generator) < 0.3] = -torch.inf
        noise = torch.empty(width)
        winner = probe(key, position, width, scores.data_ptr(), noise.data_ptr())
        assert torch.equal(noise, gumbel_rows(key, [position], width, CPU)[0])
        assert noise[-1] == np.float32(gumbel(draw_at(key, position), width - 1))
        assert winner == (scores + noise).argmax()
