"""What the tools share to ask a model: conversations, their ids, and answers in batches."""

from typing import Any

from ..engine.prompts.conversation import prompt_ids

Messages = list[dict[str, Any]]

NO_THINK_IGNORED = (
    "--no-think changes nothing: this chat template has no enable_thinking, and leaves no <think> open. "
    "If the model thinks all the same, use its Instruct version."
)


def user(text: str) -> Messages:
    """Make a conversation of one question."""
    return [{"role": "user", "content": text}]


def honours_no_think(tokenizer: Any) -> bool:
    return prompt_ids(tokenizer, user("Hi"), no_think=True) != prompt_ids(tokenizer, user("Hi"))


def eos_ids(model: Any) -> list[int]:
    eos = model.generation_config.eos_token_id
    return [eos] if isinstance(eos, int) else list(eos or ())


def pad_left(prompts: list[list[int]]) -> dict[str, list[list[int]]]:
    """Make generate()'s inputs of uneven prompts. The mask hides the padding, so its value does not matter."""
    width = max(map(len, prompts))
    return {
        "input_ids": [[0] * (width - len(ids)) + ids for ids in prompts],
        "attention_mask": [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts],
    }


def answer_batch(model: Any, prompts: list[list[int]], **options: Any) -> tuple[list[list[int]], Any]:
    """Return each prompt's new tokens, with the EOS and without padding, and generate()'s whole output."""
    output = model.generate(**pad_left(prompts), return_dict_in_generate=True, **options)
    padded_answers = output.sequences[:, max(map(len, prompts)) :].tolist()
    lengths = output.stats["lengths"]
    return [tokens[:length] for tokens, length in zip(padded_answers, lengths, strict=True)], output
