"""A trace is what the backbone computes on an example. It is kept on disk, so training never runs the backbone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save
from torch import Tensor

from ...engine.decode.calls import KeptPrefixes
from ...engine.decode.method import Engine
from ...engine.decode.sampling import not_finite
from ...engine.files import write_bytes
from ...engine.model.batch import upload
from ...engine.model.cache import SequenceCache
from ...engine.model.denoiser import DenoiserShape
from ...engine.model.description import Norm
from ..chat import answer_batch
from ..console import processes, progress
from ..images import Scene
from ..workspace import digest
from .example import Example

TOP = 16  # So many of the backbone's likeliest tokens hold nearly all of its distribution at the target temperature.
LOGIT_ROWS = 512  # Logits are computed for so many tokens at a time, to bound their memory.

Trace = dict[str, Tensor]
"""A trace's tensors, by their stored names. The example's last token has no entry, since nothing follows it.

"keys" and "values" are [layers, kv_heads, length, head_dim], and cover the prompt too. The others start at the prompt's
last token: "taps" has the states of the feature layers and the final one, and "top_ids" and "top_logprobs" have the
likeliest next tokens.
"""


def unit(x: Tensor) -> Tensor:
    """Apply an RMS norm without weights."""
    return F.rms_norm(x, x.shape[-1:], eps=Norm.eps)


class Tracer:
    """Runs the backbone, and keeps what a denoiser reads: the engine's feature layers, and the keys of `layers`."""

    def __init__(self, engine: Engine, layers: list[int]) -> None:
        self.engine = engine
        self.backend = engine.backend
        self.layers = layers

    def read_shared_prefix(self, prompts: Sequence[list[int]], tracing: bool = True) -> SequenceCache:
        """Read what all the prompts start with, such as a template's system message, into a new pool."""
        pool = self.backend.kv_pool()
        with pool.lock, self.backend.running():
            cache = pool.open([])
            self._read_into(cache, _shared_prefix(prompts))
        cache.trim()
        pool.tracing = tracing
        return cache

    def read(self, example: Example, prefix: SequenceCache | None = None) -> Trace:
        """Return the trace of an example whose answer is known. `prefix` comes from `read_shared_prefix`."""
        prefix = prefix or self.read_shared_prefix([])
        ids = example.ids
        embeddings = None
        if example.scene:
            encoded = example.scene.read()
            ids = encoded.tokens[0] + example.answer
            embeddings = encoded.embeddings
        prompt_length = example.start + 1
        with prefix.pool.lock, self.backend.running():
            cache = prefix.pool.open(
                ids[:prompt_length],
                [prefix],
                provenance=self.backend.provenance(prompt_length),
                expected=len(ids) - 1,
                embeddings=embeddings,
            )
            self._read_into(cache, ids[:-1])
        return self._trace(example, cache)

    def answer(self, model: Any, prompts: list[list[int]], **options: Any) -> list[list[int]]:
        """Answer the prompts with generate()'s `options`, and keep no traces."""
        answers, _ = answer_batch(model, prompts, past_key_values=self._shared_past(prompts, tracing=False), **options)
        return answers

    def write(self, model: Any, prompts: Sequence[Scene], **options: Any) -> list[tuple[Example, Trace]]:
        """Answer the prompts with generate()'s `options`. The passes that write an answer also leave its trace.

        A prompt with images must come alone.
        """
        ids = [prompt.ids for prompt in prompts]
        past = self._shared_past(ids, tracing=True)
        _, pixels = prompts[0].inputs()
        answers, output = answer_batch(model, ids, past_key_values=past, **pixels, **options)
        if output.past_key_values is None:
            raise RuntimeError("Training needs prefix reuse, which this backbone failed. Run diffusion-lfm self-test.")
        examples = map(Example.of, prompts, answers)
        caches = output.past_key_values.caches
        return [(example, self._trace(example, cache)) for example, cache in zip(examples, caches, strict=True)]

    def _shared_past(self, prompts: list[list[int]], tracing: bool) -> KeptPrefixes:
        """Without this, each prompt of a batch would read the system message, which can have hundreds of tokens."""
        prefix = self.read_shared_prefix(prompts, tracing)
        return KeptPrefixes([len(prefix.tokens)], [prefix], self.engine.stamp)

    def _read_into(self, cache: SequenceCache, ids: list[int]) -> None:
        for _ in self.backend.read(cache, ids):
            pass  # The backend reads one chunk for each turn of the loop.

    def _trace(self, example: Example, cache: SequenceCache) -> Trace:
        with self.backend.running():
            # The cache's trail of states ends at its last token, which may lie past the example's end.
            states = torch.cat(cache.trail)[example.start - len(cache.tokens) :][: len(example.answer)]
            top_ids, top_logprobs = self._likeliest_tokens(states[:, -1])
            keys, values = self._keys_and_values(cache, len(example.ids) - 1)
            floats = {"taps": unit(states.float()), "keys": keys, "values": values, "top_logprobs": top_logprobs}
            trace = {name: tensor.to("cpu", torch.float16).contiguous() for name, tensor in floats.items()}
            if trace["top_logprobs"].isnan().any():
                raise not_finite()
            return trace | {"top_ids": top_ids.to("cpu", torch.int32)}

    def _likeliest_tokens(self, final_states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ids and the log-probabilities of the TOP tokens after each state."""
        tops = [self.backend.logits(states).log_softmax(-1).topk(TOP) for states in final_states.split(LOGIT_ROWS)]
        return torch.cat([top.indices for top in tops]), torch.cat([top.values for top in tops])

    def _keys_and_values(self, cache: SequenceCache, length: int) -> Sequence[Tensor]:
        entries = []
        for layer in self.layers:
            store = cache.pool.stores[layer]
            entries.append(store[:, upload(cache.kv_slots[:length], store.device)].cpu())
        return torch.stack(entries).chunk(2, dim=1)  # A store has the keys' heads first, and then the values'.


def _shared_prefix(prompts: Sequence[list[int]]) -> list[int]:
    """Return the tokens that all the prompts start with. A single prompt has nothing to share."""
    prefix = []
    if len(prompts) > 1:
        for tokens in zip(*prompts, strict=False):
            if len(set(tokens)) > 1:
                break
            prefix.append(tokens[0])
    return prefix


def traces_name(weights: str, shape: DenoiserShape, base_config: Any) -> str:
    """Name a folder of traces by all that decides them, so that runs can share it. `weights` is a fingerprint."""
    identity: list[Any] = [weights, shape.taps, shape.layers]
    rope = getattr(base_config, "rope_parameters", None)
    if "partial_rotary_factor" in str(rope):
        identity.append(rope)  # transformers ignores the factor under some labels, which gives other keys.
    return digest(identity)


class Traces:
    """A folder with a file for each example's trace, named by the example's content."""

    def __init__(self, folder: Path, tracer: Tracer) -> None:
        self.folder = folder
        self.tracer = tracer

    def _file(self, example: Example) -> Path:
        return self.folder / f"{example.key}.safetensors"

    def keep(self, example: Example, trace: Trace) -> None:
        write_bytes(self._file(example), save(trace), private=True)

    def load(self, example: Example) -> Trace:
        return load_file(self._file(example))

    def complete(self, examples: list[Example]) -> None:
        """Make the traces that have no file yet. All processes must call this together."""
        state = processes()
        share = examples[state.process_index :: state.num_processes]
        missing = [example for example in share if not self._file(example).exists()]
        if missing:
            prefix = self.tracer.read_shared_prefix([example.ids[: example.start] for example in missing])
            for example in progress(missing, desc="Reading the answers", unit="answer"):
                self.keep(example, self.tracer.read(example, prefix))
        state.wait_for_everyone()
