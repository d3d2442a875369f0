"""generate() and rollouts(): transformers' conventions in, checked options to the engine, and tensors out."""

import json
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from .engine.backends.selftest import SelfTestReport
from .engine.checks import integer, number, plain
from .engine.conventions import check_ids, embedded_prompts, id_prompts, with_processors
from .engine.decode.best_of import score
from .engine.decode.calls import Call, KeptPrefixes, Prompts
from .engine.decode.method import Engine
from .engine.decode.monitor import columns
from .engine.decode.options import MAX_CANDIDATES, ModelLimits, Options, resolve
from .engine.decode.rollouts import merge_slots, merge_under_schema, parse_slot
from .engine.decode.sequence import Sequence
from .engine.model.batch import upload
from .engine.model.vision import IMAGE_INPUTS, Vision
from .engine.runtime import Runtime
from .engine.structure.guides import Guide, ScaffoldGuide, SchemaGuide, make_guide
from .engine.structure.scaffold import Slot


@dataclass
class DiffusionOutput(ModelOutput):
    """What `return_dict_in_generate=True` gives. `candidates` (texts) and `scores` hold `best_of` for each prompt.

    Without `best_of`, `scores` and `logits` are transformers': a tensor [batch, vocabulary] for each step.
    """

    sequences: Tensor
    tokens_per_forward: float | None = None
    finish_reasons: list[str] | None = None
    past_key_values: KeptPrefixes | None = None
    stats: dict[str, Any] | None = None
    slots: list[dict[str, str]] | None = None
    candidates: list[str] | None = None
    scores: list[float] | tuple[Tensor, ...] | None = None
    logits: tuple[Tensor, ...] | None = None

    @property
    def cache(self) -> KeptPrefixes | None:
        """`past_key_values`, under the name that newer transformers give it."""
        return self.past_key_values


@dataclass(frozen=True)
class Rollouts:
    """A candidate that was cut short is None, and has no part in `merged`."""

    candidates: list[Any]
    merged: Any
    stats: dict[str, Any]
    finish_reasons: list[str]
    sequences: Tensor


class DiffusionGenerationMixin:
    """For a module that provides the attributes and the first two methods below, and `parts()`."""

    runtime: Runtime
    limits: ModelLimits
    reads_images: bool
    device: Any

    def generation_defaults(self) -> dict[str, Any]:
        raise NotImplementedError

    def default_tokenizer(self) -> Any:
        raise NotImplementedError

    def engine(self, use_cache: bool = True, compile: bool | None = None) -> Engine:
        """The tested backend and its drafters, for a `Scheduler`."""
        return self.runtime.engine(self, use_cache, compile)

    def vision(self) -> Vision:
        """A vision backbone's tower, which turns a prompt's placeholders into embeddings for a `Sequence`."""
        return self.runtime.vision(self)

    def self_test(self, tokenizer: Any = None, compile: bool | None = None) -> SelfTestReport:
        """Compare each faster path with the uncached reference, and switch on the fastest that agrees."""
        return self.runtime.self_test(self, tokenizer, compile)

    def generate(self, inputs: Any = None, generation_config: Any = None, **kwargs: Any) -> Any:
        """Continue each prompt. Returns ids [batch, prompt + new], with the EOS kept and padding after it.

        The options are in docs/generation.md.
        """
        with _ending(kwargs.get("streamer")):
            prompts, options, guide, seen = self._prepare(inputs, generation_config, kwargs)
            call = Call(self.engine(options.use_cache, options.compile), options)
            rows = everyone = trunks = call.open(prompts, guide, options.temperature)
            if options.copies == 1:
                call.run(trunks, streams=not options.best_of, keep_cache=options.return_dict_in_generate)
            else:
                rows = everyone = call.branch(trunks, options.copies)
            extras: dict[str, Any] = {"past_key_values": call.kept(trunks)}
            if options.best_of:
                rows, extras["candidates"], extras["scores"] = _select(everyone, options)
            if options.best_of or options.copies > 1:
                _stream_whole(call, rows)
        sequences = _sequences(rows, prompts.device)
        _warn_if_steered(rows)
        if not options.return_dict_in_generate:
            if guide and any(row.finish != "stop" for row in rows):
                warnings.warn(
                    "The structured result was cut short, or is invalid: return_dict_in_generate=True gives the "
                    "finish_reasons. For one that was cut, raise max_new_tokens or max_time.",
                    stacklevel=2,
                )
            return sequences
        if isinstance(guide, ScaffoldGuide):
            extras["slots"] = [_slots(row) for row in rows]
        if options.output_logits:
            extras["logits"] = _steps(rows, "logits", self.limits.vocab_size, prompts.device)
        if options.output_scores:
            scores = _steps(rows, "scores", self.limits.vocab_size, prompts.device)
            extras["scores"] = (
                tuple(step.log_softmax(dim=1) for step in scores) if options.renormalize_logits else scores
            )
        stats = call.stats(sum(len(row.tokens) for row in everyone), everyone) | seen
        stats["lengths"] = [len(row.tokens) for row in rows]
        stats["steered_rows"] = [row.steered for row in rows]
        per_forward = stats["tokens"] / max(stats["forward_passes"], 1)
        return DiffusionOutput(sequences, per_forward, [str(row.finish) for row in rows], stats=stats, **extras)

    def rollouts(
        self, inputs: Any = None, *, fork_at: str, n: int = 4, weights: Iterable[float] | None = None, **kwargs: Any
    ) -> Any:
        """Decode greedily up to the key or slot `fork_at`, then sample `n` endings as one batch, and merge them.

        Returns `Rollouts`; for a batch of several prompts, a list of them.
        """
        with _ending(kwargs.get("streamer")):
            n = integer("n", n, 1, MAX_CANDIDATES)
            shares = _weights(weights, n)
            if unwanted := kwargs.keys() & {"best_of", "num_return_sequences", "scorer"}:
                raise ValueError(f"rollouts() takes n, not {unwanted.pop()}.")
            kwargs = {"temperature": 0.5, **kwargs}
            prompts, options, guide, seen = self._prepare(inputs, kwargs.pop("generation_config", None), kwargs)
            if options.output_logits or options.output_scores:
                raise ValueError("rollouts() has no output_scores or output_logits. Use generate() for those.")
            if guide is None:
                raise ValueError("rollouts() needs a json_schema or a scaffold, to know where fork_at is.")
            if fork_at not in guide.names():
                raise ValueError(f"fork_at={fork_at!r} is not a key or slot. Use one of {sorted(guide.names())}.")
            guide.pause_at = fork_at
            call = Call(self.engine(options.use_cache, options.compile), options)
            trunks = call.open(prompts, guide, (0.0,) * len(prompts.tokens))
            call.run(trunks, streams=len(trunks) == 1, keep_cache=True)
            for row in trunks:
                if row.finish == "stop":
                    warnings.warn(
                        f"The text ended with no choice after {fork_at!r}, so all rollouts are equal.", stacklevel=2
                    )
                if row.guide:
                    row.guide.pause_at = None
            rows = call.branch(trunks, n)
        _warn_if_steered(rows)
        shared = sum(len(row.tokens) for row in trunks)
        stats = call.stats(sum(len(row.tokens) for row in rows) - (n - 1) * shared, rows) | {"shared_tokens": shared}
        stats |= seen
        results = [_merge(rows[at : at + n], shares, stats, prompts.device) for at in range(0, len(rows), n)]
        return results[0] if len(results) == 1 else results

    def draft(self, input_ids: Any) -> list[int]:
        """The drafter's whole greedy block after one prompt, uncut by pacing. It may be empty."""
        given = plain(input_ids)
        flat = isinstance(given, list) and not any(isinstance(one, list) for one in given)
        context, *others = check_ids([given] if flat else given, self.limits.vocab_size).tolist()
        if others:
            raise ValueError(f"draft() takes one prompt, and input_ids has {1 + len(others)}. Call it for each.")
        asked = {"method": "speculative", "max_new_tokens": 1}
        return Call(self.engine(), resolve({}, [asked], self.limits, [len(context)], len(context))).draft(context)

    def _prepare(
        self, inputs: Any, config: Any, kwargs: dict[str, Any]
    ) -> tuple[Prompts, Options, Guide | None, dict[str, Any]]:
        """Check everything that can be checked before the model runs. Then read any images, and return their stats."""
        if inputs is not None and kwargs.get("input_ids") is not None:
            raise TypeError("Give the prompt once: as the first argument, or as input_ids.")
        if config is not None and not hasattr(config, "to_diff_dict"):
            raise TypeError(f"generation_config must be a GenerationConfig, not {type(config).__name__}.")
        ids, embeds, mask = (kwargs.pop(name, None) for name in ("input_ids", "inputs_embeds", "attention_mask"))
        images = {name: value for name in IMAGE_INPUTS if (value := kwargs.pop(name, None)) is not None}
        if images and embeds is not None:
            raise ValueError("Images take the places of ids. Pass input_ids with them, and no inputs_embeds.")
        ids, defaults, limits = ids if inputs is None else inputs, self.generation_defaults(), self.limits
        sources = [config.to_diff_dict() if config is not None else {}, kwargs]
        if embeds is None:
            prompts = id_prompts(ids, mask, [defaults, *sources], limits.vocab_size)
        else:
            prompts = embedded_prompts(embeds, ids, mask, limits.vocab_size, limits.hidden_size)
        width = len(prompts.shown[0])
        options = resolve(defaults, sources, limits, [len(row) for row in prompts.tokens], width or embeds.shape[1])
        options = with_processors(options, width, self.device)
        if options.past_key_values is not None and not hasattr(options.past_key_values, "stamp"):
            raise TypeError("past_key_values must be the one that an earlier call of this generate() returned.")
        if options.tokenizer is None and (options.structured or options.stop_strings or options.best_of):
            options = replace(options, tokenizer=self.default_tokenizer())
        text = options.tokenizer, options.eos_token_id, limits.vocab_size
        guide = make_guide(options.json_schema, options.scaffold, *text)
        if embeds is not None or not (images or self.reads_images):
            return prompts, options, guide, {}
        seen = self.vision().read(prompts.tokens, images)
        prompts = replace(prompts, tokens=seen.tokens, embeddings=seen.embeddings)
        return prompts, options, guide, {"tower_runs": seen.tower_runs, "tower_seconds": seen.tower_seconds}


@contextmanager
def _ending(streamer: Any) -> Iterator[None]:
    """End the stream whatever happens, or a reader on another thread would wait for ever."""
    try:
        yield
    finally:
        if hasattr(streamer, "end"):
            streamer.end()


def _warn_if_steered(rows: list[Sequence]) -> None:
    if any(row.steered for row in rows):
        warnings.warn(
            "The token budget ended the structure before the model did, so its last values may be filler. "
            "Raise max_new_tokens, or the slot's max_tokens.",
            stacklevel=3,
        )


def _sequences(rows: list[Sequence], device: torch.device) -> Tensor:
    new = columns(rows, 0, max(len(row.tokens) for row in rows), device)
    return torch.cat([upload([row.shown for row in rows], device), new], dim=1)


def _steps(rows: list[Sequence], name: str, vocab_size: int, device: torch.device) -> tuple[Tensor, ...]:
    """The records' logits or scores. Where there is none, the token that stands there is certain."""
    tokens = columns(rows, 0, max(len(row.tokens) for row in rows), device).T  # [steps, batch]
    table = torch.full((*tokens.shape, vocab_size), -math.inf, dtype=torch.float32, device=device)
    table.scatter_(2, tokens[..., None], 0.0)
    for i, row in enumerate(rows):
        for step, record in enumerate(row.records):
            if (values := getattr(record, name)) is not None:
                table[step, i] = values
    return table.unbind()


def _text(row: Sequence) -> str:
    tokens = row.tokens[:-1] if row.tokens and row.tokens[-1] in row.options.eos_token_id else row.tokens
    return row.options.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def _slots(row: Sequence) -> dict[str, str]:
    return row.guide.slots(len(row.tokens)) if isinstance(row.guide, ScaffoldGuide) else {}


def _select(rows: list[Sequence], options: Options) -> tuple[list[Sequence], list[str], list[float]]:
    texts = [_text(row) for row in rows]
    scores = [score(row, text) for row, text in zip(rows, texts, strict=True)]
    best = []
    for at in range(0, len(rows), options.copies):
        ranked = sorted(range(at, at + options.copies), key=lambda i: -scores[i])
        best += [rows[i] for i in ranked[: options.num_return_sequences]]
    return best, texts, scores


def _stream_whole(call: Call, rows: list[Sequence]) -> None:
    """What is returned is only known at the end."""
    if call.options.streamer is not None:
        call.monitor(rows, streams=True).stream()


def _weights(weights: Iterable[float] | None, n: int) -> list[float]:
    if weights is None:
        return [1.0] * n
    if not isinstance(weights := plain(weights), list | tuple):
        raise TypeError(f"weights must be a list of {n} numbers, not {weights!r}.")
    shares = [number("weights", weight, 0) for weight in weights]
    if len(shares) != n or not any(shares):
        raise ValueError(f"weights must have one number for each of the n={n} rollouts, not all 0. It is {shares}.")
    return shares


def _merge(rows: list[Sequence], weights: list[float], stats: dict[str, Any], device: torch.device) -> Rollouts:
    guide, options = rows[0].guide, rows[0].options

    def parse(row: Sequence) -> Any:
        if isinstance(guide, SchemaGuide):
            return json.loads(_text(row))
        return {name: parse_slot(text) for name, text in _slots(row).items()}

    values = [parse(row) if row.finish == "stop" else None for row in rows]
    voters = [(value, w) for row, value, w in zip(rows, values, weights, strict=True) if w and row.finish == "stop"]
    if any(row.finish != "stop" for row in rows):
        warnings.warn("Some rollouts were cut short, and are None. Raise max_new_tokens or max_time.", stacklevel=4)
    if not voters:
        merged = None
    elif isinstance(guide, SchemaGuide):
        merged = merge_under_schema(voters, guide.schema)
    else:
        merged = merge_slots(voters, [piece for piece in options.scaffold if isinstance(piece, Slot)])
    return Rollouts(values, merged, stats, [str(row.finish) for row in rows], _sequences(rows, device))
