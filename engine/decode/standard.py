"""What becomes of the options of transformers' generate that have no code of ours."""

from typing import Any

from ..checks import plain

# Its own processors serve these. Each is listed with the value at which it does nothing.
APPLIED_BY_TRANSFORMERS: dict[str, Any] = {
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff"), 0),
    "typical_p": 1,
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "begin_suppress_tokens", "exponential_decay_length_penalty")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id")),
}
# These are refused, unless at that value.
REFUSED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "length_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("diversity_penalty", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    "guidance_scale": 1,
    **dict.fromkeys(("output_attentions", "output_hidden_states"), False),
    **dict.fromkeys(("early_stopping", "remove_invalid_values", "synced_gpus", "token_healing"), False),
    **dict.fromkeys(("is_assistant", "use_mtp"), False),
    **dict.fromkeys(("constraints", "force_words_ids", "dola_layers", "top_h", "watermarking_config")),
    **dict.fromkeys(("assistant_model", "assistant_tokenizer", "assistant_early_exit", "assistant_ensemble_weight")),
    **dict.fromkeys(("negative_prompt_ids", "negative_prompt_attention_mask", "custom_generate", "position_ids")),
}
# These can't change the text: how transformers would cache, compile or draft, and what pipelines fill in.
IGNORED = (
    *("transformers_version", "_from_model_config", "_commit_hash", "bos_token_id", "token_type_ids"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("speculation_type", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config"),
    "decoder_start_token_id",
)


def is_neutral(name: str, value: Any) -> bool:
    """Whether a served or refused option does nothing at this value."""
    value = plain(value)
    return value is None or value in ((APPLIED_BY_TRANSFORMERS | REFUSED)[name], [], (), {})
