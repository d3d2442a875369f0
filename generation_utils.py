"""generate() and rollouts(): transformers' conventions in, checked options to the engine, and tensors out."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor
from transformers.utils import ModelOutput

from .engine.backends.selftest import SelfTestReport
from .engine.checks import integer, plain
from .engine.conventions import check_ids, embedded_prompts, id_prompts, with_processors
from .engine.decode.best_of import score
from .engine.decode.calls import Call, KeptPrefixes, Prompts
from .engine.decode.forks import Rollouts, check_weights, merge_rollouts, pause_at, resume_after_fork
from .engine.decode.method import Engine
from .engine.decode.options import MAX_CANDIDATES, ModelLimits, Options
from .engine.decode.resolution import resolve
from .engine.decode.results import answer_text, best_rows, recorded_steps, slot_texts, with_prompts
from .engine.decode.sequence import Sequence
from .engine.model.vision import IMAGE_INPUTS, Vision
from .engine.runtime import Runtime
from .engine.spelling import argument
from .engine.structure.base import Guide
from .engine.structure.guides import make_guide
from .engine.structure.scaffold_guide import ScaffoldGuide

ROLLOUT_TEMPERATURE = 0.5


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


class _PreparedCall(NamedTuple):
    """A call's arguments, once they are checked and any images are encoded."""

    prompts: Prompts
    options: Options
    guide: Guide | None
    image_stats: dict[str, Any]


class DiffusionGenerationMixin:
    """Adds generation to a module, which provides the attributes and the first two methods below, and `parts()`."""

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
        """A vision backbone's encoder, which turns a prompt's placeholders into embeddings for a `Sequence`."""
        return self.runtime.vision(self)

    def self_test(self, tokenizer: Any = None, compile: bool | None = None) -> SelfTestReport:
        """Compare each faster path with the uncached reference, and switch on the fastest that agrees."""
        return self.runtime.self_test(self, tokenizer, compile)

    def generate(self, inputs: Any = None, generation_config: Any = None, **kwargs: Any) -> Any:
        """Continue each prompt. Returns ids [batch, prompt + new], with the EOS kept and padding after it.

        The options are in docs/generation.md.
        """
        with _ending_stream(kwargs.get("streamer")):
            prompts, options, guide, image_stats = self._prepare(inputs, generation_config, kwargs)
            call = Call(self.engine(options.use_cache, options.compile), options)
            trunks = call.open(prompts, guide, options.temperature)
            if options.copies == 1:
                call.run(trunks, streams=not options.best_of, keep_cache=options.return_dict_in_generate)
                candidates = trunks
            else:
                candidates = call.branch(trunks, options.copies)
            rows = candidates
            extras: dict[str, Any] = {}
            if options.best_of:
                extras["candidates"] = [answer_text(candidate) for candidate in candidates]
                extras["scores"] = list(map(score, candidates, extras["candidates"]))
                rows = best_rows(candidates, extras["scores"], options)
            if options.streamer is not None and (options.best_of or options.copies > 1):
                call.monitor(rows, streams=True).stream()  # only now is it known what is returned
        _warn_if_steered(rows)
        sequences = with_prompts(rows, prompts.device)
        if not options.return_dict_in_generate:
            _warn_if_structure_is_unfinished(rows)
            return sequences
        if isinstance(guide, ScaffoldGuide):
            extras["slots"] = [slot_texts(row) for row in rows]
        extras |= recorded_steps(rows, options, self.limits.vocab_size, prompts.device)
        stats = call.stats(sum(len(candidate.tokens) for candidate in candidates), candidates) | image_stats
        stats["lengths"] = [len(row.tokens) for row in rows]
        stats["steered_rows"] = [row.steered for row in rows]
        return DiffusionOutput(
            sequences=sequences,
            tokens_per_forward=stats["tokens"] / max(stats["forward_passes"], 1),
            finish_reasons=[str(row.finish) for row in rows],
            past_key_values=call.kept(trunks),
            stats=stats,
            **extras,
        )

    def rollouts(
        self, inputs: Any = None, *, fork_at: str, n: int = 4, weights: Iterable[float] | None = None, **kwargs: Any
    ) -> Rollouts | list[Rollouts]:
        """Decode greedily up to the key or scaffold slot `fork_at`, sample `n` endings as one batch, and merge them.

        Returns `Rollouts`, or for a batch of several prompts a list of them.
        """
        with _ending_stream(kwargs.get("streamer")):
            n = integer("n", n, 1, MAX_CANDIDATES)
            checked_weights = check_weights(weights, n)
            for name in ("best_of", "num_return_sequences", "scorer"):
                if name in kwargs:
                    raise ValueError(f"rollouts() takes n, not {name}.")
            kwargs.setdefault("temperature", ROLLOUT_TEMPERATURE)
            prompts, options, guide, image_stats = self._prepare(inputs, kwargs.pop("generation_config", None), kwargs)
            if options.output_logits or options.output_scores:
                raise ValueError("rollouts() has no output_scores or output_logits. Use generate() for those.")
            pause_at(guide, fork_at)
            call = Call(self.engine(options.use_cache, options.compile), options)
            trunks = call.open(prompts, guide, temperatures=(0.0,) * len(prompts.tokens))
            call.run(trunks, streams=len(trunks) == 1, keep_cache=True)
            resume_after_fork(trunks, fork_at)
            rows = call.branch(trunks, n)
        _warn_if_steered(rows)
        shared_tokens = sum(len(trunk.tokens) for trunk in trunks)
        distinct_tokens = sum(len(row.tokens) for row in rows) - (n - 1) * shared_tokens
        stats = call.stats(distinct_tokens, rows) | {"shared_tokens": shared_tokens} | image_stats
        if any(row.finish != "stop" for row in rows):
            warnings.warn("Some rollouts were cut short, and are None. Raise max_new_tokens or max_time.", stacklevel=2)
        results = [
            merge_rollouts(rows[start : start + n], checked_weights, stats, prompts.device)
            for start in range(0, len(rows), n)
        ]
        return results[0] if len(results) == 1 else results

    def draft(self, input_ids: Any) -> list[int]:
        """The drafter's whole greedy block after one prompt, uncut by pacing. It may be empty."""
        ids = plain(input_ids)
        is_one_row = isinstance(ids, list) and not any(isinstance(item, list) for item in ids)
        rows = check_ids([ids] if is_one_row else ids, self.limits.vocab_size).tolist()
        if len(rows) > 1:
            raise ValueError(f"draft() takes one prompt, and input_ids has {len(rows)}. Call it for each.")
        (context,) = rows
        keywords = {"method": "speculative", "max_new_tokens": 1}
        options = resolve({}, [keywords], self.limits, [len(context)], len(context))
        return Call(self.engine(), options).draft(context)

    def _prepare(self, inputs: Any, config: Any, kwargs: dict[str, Any]) -> _PreparedCall:
        """Check everything that can be checked before the model runs, and then encode any images."""
        if config is not None and not hasattr(config, "to_diff_dict"):
            raise TypeError(f"generation_config must be a GenerationConfig, not {type(config).__name__}.")
        ids, embeds, mask, images = _take_inputs(inputs, kwargs)
        limits = self.limits
        defaults = self.generation_defaults()
        sources = [config.to_diff_dict() if config is not None else {}, kwargs]
        if embeds is None:
            prompts = id_prompts(ids, mask, [defaults, *sources], limits.vocab_size)
        else:
            prompts = embedded_prompts(embeds, ids, mask, limits.vocab_size, limits.hidden_size)
        shown_width = len(prompts.shown[0])  # 0 where there are only embeddings
        lengths = [len(row) for row in prompts.tokens]
        options = resolve(defaults, sources, limits, lengths, shown_width or embeds.shape[1])
        options = with_processors(options, shown_width, self.device)
        if options.past_key_values is not None and not hasattr(options.past_key_values, "stamp"):
            raise TypeError("past_key_values must be the one that an earlier call of this generate() returned.")
        if options.tokenizer is None and (options.structured or options.stop_strings or options.best_of):
            options = replace(options, tokenizer=self.default_tokenizer())
        guide = make_guide(
            options.json_schema, options.scaffold, options.tokenizer, options.eos_token_id, limits.vocab_size
        )
        if embeds is not None or not (images or self.reads_images):
            return _PreparedCall(prompts, options, guide, {})
        encoded = self.vision().read(prompts.tokens, images)
        prompts = replace(prompts, tokens=encoded.tokens, embeddings=encoded.embeddings)
        image_stats = {"tower_runs": encoded.tower_runs, "tower_seconds": encoded.tower_seconds}
        return _PreparedCall(prompts, options, guide, image_stats)


class _Inputs(NamedTuple):
    """The arguments of a call that make up its prompts, as the caller gave them."""

    ids: Any
    embeds: Any
    mask: Any
    images: dict[str, Any]


def _take_inputs(first_argument: Any, kwargs: dict[str, Any]) -> _Inputs:
    """Remove the inputs from `kwargs`, which leaves the options."""
    ids = kwargs.pop("input_ids", None)
    if first_argument is not None and ids is not None:
        raise TypeError("Give the prompt once: as the first argument, or as input_ids.")
    embeds = kwargs.pop("inputs_embeds", None)
    image_inputs = {name: kwargs.pop(name, None) for name in IMAGE_INPUTS}
    images = {name: value for name, value in image_inputs.items() if value is not None}
    if images and embeds is not None:
        raise ValueError("Images take the places of ids. Pass input_ids with them, and no inputs_embeds.")
    return _Inputs(first_argument if ids is None else ids, embeds, kwargs.pop("attention_mask", None), images)


@contextmanager
def _ending_stream(streamer: Any) -> Iterator[None]:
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
            f"Raise {argument('max_new_tokens')}, or the slot's max_tokens.",
            stacklevel=3,
        )


def _warn_if_structure_is_unfinished(rows: list[Sequence]) -> None:
    if any(row.guide and row.finish != "stop" for row in rows):
        warnings.warn(
            "The structured result was cut short, or is invalid: return_dict_in_generate=True gives the "
            f"finish_reasons. For one that was cut, raise {argument('max_new_tokens')} or max_time.",
            stacklevel=3,
        )
