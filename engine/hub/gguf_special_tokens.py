"""Which of a GGUF file's tokens are special, and which of them end an answer.

A file names one EOS token, and often not the one that ends a chat's turn. Files are published for llama.cpp, which
recognises further tokens by their text. The rules here give the same tokens as it does.
"""

from enum import IntEnum

import numpy as np

from .gguf_file import Header, damaged


class TokenType(IntEnum):
    """The values of tokenizer.ggml.token_type that matter here."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4  # it is matched whole, as a control token is, but it is part of the text


_NO_TOKEN = (-1, 0xFFFFFFFF)
_SENTENCEPIECE_DEFAULTS = {"unknown": 0, "bos": 1, "eos": 2}

_ENDING_TEXTS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|end|>",
    "</s>",
    "<|eot|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<|ifm|im_end|>",
    "<\uff5cend▁of▁sentence\uff5c>",
)

# The tokens with which code models fill in the middle of a file. Where a file does not give a role's id, the role goes
# to a token with one of these texts.
_INFILL_TEXTS = {
    "fim_pre": (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<\uff5cfim▁begin\uff5c>", "<PRE>", "▁<PRE>"),
        *("<|code_prefix|>", "<|prefix|>", "<|plamo:fim_prefix|>"),
    ),
    "fim_suf": (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<\uff5cfim▁hole\uff5c>", "<SUF>", "▁<SUF>"),
        *("<|code_suffix|>", "<|suffix|>", "<|plamo:fim_suffix|>"),
    ),
    "fim_mid": (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<\uff5cfim▁end\uff5c>", "<MID>", "▁<MID>"),
        *("<|code_middle|>", "<|middle|>", "<|plamo:fim_middle|>"),
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
_OLDER_ROLE_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_VISIBLE_MARKERS = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")
_PHI3_KEEPS_SPACES_AFTER = ("<unk>", "<s>", "<|endoftext|>")


def special_id(header: Header, role: str, vocab_size: int) -> int | None:
    """The id that a file gives to a role, such as "bos" or "eos"."""
    is_sentencepiece = header.get("tokenizer.ggml.model", str, None) == "llama"
    default = _SENTENCEPIECE_DEFAULTS.get(role) if is_sentencepiece else None
    token = header.get(f"tokenizer.ggml.{role}_token_id", int, default)
    if token is None or token in _NO_TOKEN:
        return None
    if not 0 <= token < vocab_size:
        raise damaged(f"its {role} token is {token}, of {vocab_size} tokens")
    return token


def per_token(header: Header, name: str, default: float) -> list:
    """An array of the tokenizer's metadata that has one number for each token."""
    token_count = len(header.get("tokenizer.ggml.tokens", list))
    values = header.get(f"tokenizer.ggml.{name}", np.ndarray, np.full(token_count, default))
    if len(values) != token_count:
        raise damaged(f"it has {token_count} tokens, and {name} for {len(values)}")
    return values.tolist()


def end_of_generation_ids(header: Header, vocab_size: int) -> list[int]:
    """The ids that end an answer. The file's EOS token comes first."""
    tokens = header.get("tokenizer.ggml.tokens", list, [])
    if len(tokens) > vocab_size:
        raise damaged(f"it has {len(tokens)} tokens, and embeddings for {vocab_size}")
    ids = _ids_by_text(tokens)
    recognised = _recognised_infill_ids(header, ids)
    candidates = [recognised.get(role, special_id(header, role, vocab_size)) for role in _ENDING_ROLES]
    candidates += [ids.get(text) for text in _ENDING_TEXTS]
    exempt = _exempt_tokens(ids)
    return [token for token in dict.fromkeys(candidates) if token is not None and token not in exempt]


def token_types(header: Header) -> list[int]:
    """Each token's type. A token that is recognised by its text is a control token, whatever the file says."""
    types = per_token(header, "token_type", TokenType.NORMAL)
    ids = _ids_by_text(header.get("tokenizer.ggml.tokens", list))
    corrections = dict.fromkeys(_recognised_infill_ids(header, ids).values(), TokenType.CONTROL)
    corrections |= {ids[text]: TokenType.CONTROL for text in _ENDING_TEXTS if text in ids}
    corrections |= {ids[text]: TokenType.USER_DEFINED for text in _VISIBLE_MARKERS if text in ids}
    corrections |= _exempt_tokens(ids)
    return [corrections.get(token, stored) for token, stored in enumerate(types)]


def swallows_spaces(header: Header, text: str) -> bool:
    """Whether the white space after this special token is dropped. A file can't say so, and only Phi-3 needs it."""
    model_name = header.get("general.name", str, "").lower()
    is_phi3 = "phi-3" in model_name or "phi3" in model_name
    return is_phi3 and text not in _PHI3_KEEPS_SPACES_AFTER


def _ids_by_text(tokens: list[str]) -> dict[str, int]:
    return {text: token for token, text in enumerate(tokens)}


def _recognised_infill_ids(header: Header, ids: dict[str, int]) -> dict[str, int]:
    """The ids of the infill roles that the file does not name, but whose texts are in its vocabulary."""
    recognised = {}
    for role, texts in _INFILL_TEXTS.items():
        names = (role, _OLDER_ROLE_NAMES.get(role, role))
        is_named = any(header.get(f"tokenizer.ggml.{name}_token_id", int, -1) not in _NO_TOKEN for name in names)
        matches = [ids[text] for text in texts if text in ids]
        if matches and not is_named:
            recognised[role] = matches[0]
    return recognised


def _exempt_tokens(ids: dict[str, int]) -> dict[int, TokenType]:
    """The tokens that end an answer in most vocabularies but not in this one, each with its proper type."""
    exempt = {}
    # In chats with channels, such as gpt-oss's, <|end|> only closes one of an answer's several messages.
    ends_on_calls = "<|call|>" in ids or "<|calls|>" in ids
    if "<|end|>" in ids and ends_on_calls and ("<|return|>" in ids or "<|flush|>" in ids):
        exempt[ids["<|end|>"]] = TokenType.USER_DEFINED
    # In the vocabularies that have one of these markers, </s> is HTML.
    if "</s>" in ids and any(text in ids for text in ("<|tool_response>", "<|plamo:eos|>", '<rfl:parameter name="')):
        exempt[ids["</s>"]] = TokenType.NORMAL
    return exempt
