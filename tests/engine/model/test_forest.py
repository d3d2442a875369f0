"""A forest equals its paths, run one by one through the backbone's own forward."""

import pytest
import torch
from diffusion_lfm.engine.model.batch import MASK, ROOT, Segment
from diffusion_lfm.engine.model.cues import MATCH_LENGTHS, as_text, next_cue, next_cues
from helpers import ARCHITECTURES, VOCABULARY, on_device
from hypothesis import given
from hypothesis import strategies as st

tokens = st.integers(3, VOCABULARY - 1)


@st.composite
def trees(draw):
    ids = draw(st.lists(tokens, min_size=1, max_size=12))
    return (
        ids,
        [draw(st.integers(max(ROOT, i - 4), i - 1)) for i in range(len(ids))],
        draw(st.integers(0, len(ids) - 1)),
    )


def path_to(node, parents):
    return [] if node == ROOT else [*path_to(parents[node], parents), node]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", ARCHITECTURES)
@given(forests=st.lists(st.lists(trees(), min_size=2, max_size=2), min_size=2, max_size=3))
@torch.inference_mode()
def test_a_random_tree_equals_its_paths(shared_model, kind, compiled, forests):
    """Each round commits a random path of each tree, so later ones also test what the cache kept."""
    model = shared_model(kind)
    backend = model.engine(compile=compiled).backend
    pool = backend.kv_pool()
    caches, texts = [pool.open([]), pool.open([])], [[], []]
    for forest in forests:
        segments = [Segment(cache, ids, parents) for cache, (ids, parents, _) in zip(caches, forest, strict=True)]
        output = backend.forward(backend.batch(segments))
        for i, (ids, parents, kept) in enumerate(forest):
            paths = [texts[i] + [ids[at] for at in path_to(node, parents)] for node in range(len(ids))]
            width = max(map(len, paths))
            states = model.backbone.base_model(on_device([path + [0] * (width - len(path)) for path in paths]))
            expected = torch.stack([own[len(path) - 1] for own, path in zip(states[0], paths, strict=True)])
            torch.testing.assert_close(output.hidden(i), expected, atol=2e-4, rtol=0)
            texts[i] = paths[kept]
        output.commit([path_to(kept, parents) for _, parents, kept in forest])
        assert [cache.tokens for cache in caches] == texts


@torch.inference_mode()
def test_reading_changes_nothing(lfm):
    backend = lfm.engine().backend
    cache = backend.kv_pool().open([])

    def read(ids):
        return backend.forward(backend.batch([Segment(cache, ids)]))

    read([5, 6, 7]).commit([[0, 1, 2]])
    first, _, again = read([8, 9]), read([99] * 9), read([8, 9])
    assert torch.equal(first.states, again.states) and cache.tokens == [5, 6, 7]
    with pytest.raises(RuntimeError, match="later pass"):
        first.commit([[0]])


@given(texts=st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=20), min_size=20, max_size=20))
def test_cues_on_the_device_equal_the_hosts(texts):
    texts += [text * 2 for text in texts]
    padded = [[MASK] * (MATCH_LENGTHS[-1] + 40 - len(text)) + text for text in texts]
    assert next_cues(on_device(padded)).tolist() == [list(next_cue(as_text(text))) for text in texts]
