"""What becomes of those options of transformers' generate() that have no code of ours."""

from typing import Any

from ..checks import plain

APPLIED_BY_TRANSFORMERS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "sequence_bias",
)
"""transformers' own logits processors apply these."""

REFUSED: dict[str, Any] = {
    "assistant_early_exit": None,
    "assistant_ensemble_weight": None,
    "assistant_model": None,
    "assistant_tokenizer": None,
    "constraints": None,
    "custom_generate": None,
    "diversity_penalty": 0,
    "dola_layers": None,
    "early_stopping": False,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "force_words_ids": None,
    "guidance_scale": 1,
    "is_assistant": False,
    "length_penalty": 1,
    "negative_prompt_attention_mask": None,
    "negative_prompt_ids": None,
    "num_beam_groups": 1,
    "num_beams": 1,
    "output_attentions": False,
    "output_hidden_states": False,
    "penalty_alpha": 0,
    "position_ids": None,
    "remove_invalid_values": False,
    "synced_gpus": False,
    "token_healing": False,
    "top_h": None,
    "use_mtp": False,
    "watermarking_config": None,
}
"""These are refused, unless they have the value at which they do nothing."""

IGNORED = (
    # What a stored config or a pipeline fills in:
    "_commit_hash",
    "_from_model_config",
    "bos_token_id",
    "decoder_start_token_id",
    "token_type_ids",
    "transformers_version",
    # How transformers would draft:
    "assistant_confidence_threshold",
    "assistant_lookbehind",
    "max_matching_ngram_size",
    "num_assistant_tokens",
    "num_assistant_tokens_schedule",
    "prompt_lookup_num_tokens",
    "speculation_type",
    "target_lookbehind",
    # How it would cache, batch and compile:
    "cache_config",
    "cache_implementation",
    "compile_config",
    "continuous_batching_config",
    "disable_compile",
    "low_memory",
    "max_cache_len",
    "prefill_chunk_size",
)
"""These can't change the text."""


def is_neutral(name: str, value: Any) -> bool:
    """Whether an option that is refused, or that transformers applies, does nothing at this value."""
    return plain(value) in (None, REFUSED.get(name), [], (), {})
