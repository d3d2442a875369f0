"""Where transformers' conventions meet the decoder: padded prompts, and the options that its own processors apply."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from .checks import plain
from .decode.calls import Prompts
from .decode.options import Options
from .decode.resolution import resolve
from .model.batch import name_embeddings


def check_ids(ids: Any, vocab_size: int) -> Tensor:
    """A caller's `input_ids` as a tensor [batch, length] on the host."""
    cure = 'Tokenise the prompt: model.generate(**tokenizer(text, return_tensors="pt")).'
    if ids is None:
        raise ValueError(f"input_ids is missing: the prompt is empty. {cure}")
    try:
        ids = torch.as_tensor(ids, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"input_ids must be a tensor of token ids, not {type(ids).__name__}. {cure}") from error
    if not ids.numel():
        raise ValueError("input_ids is empty. Give a prompt of at least one token.")
    if ids.is_floating_point() or ids.dtype == torch.bool:
        raise TypeError(f"input_ids must hold integers, not {ids.dtype}. {cure}")
    if ids.ndim != 2:
        raise ValueError(f"input_ids must have the shape [batch, length], not {list(ids.shape)}. {cure}")
    for token in (int(ids.min()), int(ids.max())):
        if not 0 <= token < vocab_size:
            raise ValueError(
                f"input_ids has the id {token}, outside 0 to {vocab_size - 1}. Use the backbone's tokenizer."
            )
    return ids


def id_prompts(input_ids: Any, mask: Any, sources: list[Mapping[str, Any]], vocab_size: int) -> Prompts:
    """The prompts of a call with `input_ids`. `sources` are its options, of which a later one wins."""
    ids = check_ids(input_ids, vocab_size)
    if mask is None:
        mask = _infer_mask(ids, _setting(sources, "pad_token_id"), _setting(sources, "eos_token_id"))
    device = input_ids.device if isinstance(input_ids, Tensor) else ids.device
    return Prompts(_unpad(ids, mask), ids.tolist(), device, {})


def _setting(sources: list[Mapping[str, Any]], name: str) -> Any:
    for source in reversed(sources):
        if source.get(name) is not None:
            return plain(source[name])
    return None


def _infer_mask(ids: Tensor, pad: Any, eos: Any) -> Tensor:
    """As in transformers, the pad token is padding unless it is also an EOS. Only a row's edges can be padding."""
    eos_tokens = eos if isinstance(eos, list | tuple) else [eos]
    if not isinstance(pad, int) or pad in eos_tokens:
        return torch.ones_like(ids)
    is_text = ids.ne(pad)
    from_first_text = is_text.cumsum(1) > 0
    up_to_last_text = is_text.flip(1).cumsum(1).flip(1) > 0
    return from_first_text & up_to_last_text


def embedded_prompts(embeds: Any, input_ids: Any, mask: Any, vocab_size: int, hidden_size: int) -> Prompts:
    """The prompts of a call with `inputs_embeds`. As in transformers, any ids are only put before the output."""
    has_shape = isinstance(embeds, Tensor) and embeds.ndim == 3 and embeds.shape[2] == hidden_size and embeds.numel()
    if not has_shape or not embeds.is_floating_point() or not embeds.isfinite().all():
        raise ValueError(f"inputs_embeds must be a tensor [batch, length, {hidden_size}] of finite floats.")
    shown = [[] for _ in embeds] if input_ids is None else check_ids(input_ids, vocab_size).tolist()
    if len(shown) != len(embeds):
        raise ValueError(f"input_ids has {len(shown)} rows, and inputs_embeds {len(embeds)}. Leave input_ids out.")
    names, rows = name_embeddings(embeds.flatten(0, 1))
    tokens = torch.tensor(names, device="cpu").view(embeds.shape[:2])
    return Prompts(_unpad(tokens, torch.ones_like(tokens) if mask is None else mask), shown, embeds.device, rows)


def _unpad(tokens: Tensor, mask: Any) -> list[list[int]]:
    mask = torch.as_tensor(mask, device="cpu")
    if mask.shape != tokens.shape or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(
            f"attention_mask must hold 0 and 1 in input_ids' shape {list(tokens.shape)}, not {list(mask.shape)}."
        )
    rows = [row[row_mask.bool()].tolist() for row, row_mask in zip(tokens, mask, strict=True)]
    if not all(rows):
        raise ValueError(
            f"Row {rows.index([])} of input_ids is empty, or all padding by attention_mask. Give it a token."
        )
    return rows


def request_options(model: Any, prompt_length: int, **keywords: Any) -> Options:
    """The options for a `Sequence` with one prompt, from generate()'s keywords. None leaves one to the model."""
    options = resolve(model.generation_defaults(), [keywords], model.limits, [prompt_length], prompt_length)
    return with_processors(options, prompt_length, model.device)


def with_processors(options: Options, width: int, device: torch.device) -> Options:
    """Add the processors for `options.for_transformers`, in transformers' order. Prompts are padded to `width`."""
    if not options.for_transformers:
        return options
    eos = list(options.eos_token_id)
    max_length = width + options.max_new_tokens
    early = _build_processors(options, sequence_bias=transformers.SequenceBiasLogitsProcessor)
    late = _build_processors(
        options,
        bad_words_ids=lambda words: transformers.NoBadWordsLogitsProcessor(words, eos or None),
        forced_bos_token_id=transformers.ForcedBOSTokenLogitsProcessor,
        forced_eos_token_id=lambda ids: transformers.ForcedEOSTokenLogitsProcessor(max_length, list(ids), device),
        exponential_decay_length_penalty=lambda decay: transformers.ExponentialDecayLengthPenalty(decay, eos, width),
        begin_suppress_tokens=lambda ids: transformers.SuppressTokensAtBeginLogitsProcessor(ids, width, device),
    )
    return replace(options, early_processors=early, logits_processor=late + options.logits_processor)


def _build_processors(options: Options, **makers: Callable[[Any], Any]) -> tuple[Any, ...]:
    """Call the maker of each option that was given, with the option's value."""
    processors = []
    for name, make in makers.items():
        if name in options.for_transformers:
            value = options.for_transformers[name]
            try:
                processors.append(make(value))
            except (ValueError, TypeError, IndexError, RuntimeError) as error:
                raise ValueError(f"{name}={value!r} can't be used. {error}") from error
    return tuple(processors)
