"""Building the tokenizer that a GGUF file describes, so that it cuts text as llama.cpp does.

transformers' converter does not split SmolLM's digits, and in 5.17 it has no lfm2 and takes a Llama's BOS for its EOS.
"""

from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from ..spelling import keyword
from .gguf_file import GGUFError, Header, damaged
from .gguf_special_tokens import TokenType, per_token, special_id, swallows_spaces, token_types

_SPACE_MARK = "▁"  # stands for a space in SentencePiece's tokens
_MAX_PIECE_LENGTH = 256
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _LLAMA3.replace(r"\p{N}{1,3}", r"\p{N}")
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES


class PreTokenizer(NamedTuple):
    """How a byte-level tokenizer cuts text into words, before any tokens are merged."""

    patterns: tuple[str, ...]  # applied one after another
    takes_known_words_whole: bool = False  # a word that is in the vocabulary needs no merges
    adds_bos: bool = False  # unless the file says otherwise


_LIKE_LLAMA3 = PreTokenizer((_LLAMA3,), takes_known_words_whole=True, adds_bos=True)
PRE_TOKENIZERS = {
    **dict.fromkeys(("lfm2", "llama3", "llama-v3", "llama-bpe", "falcon3"), _LIKE_LLAMA3),
    **dict.fromkeys(("smollm", "starcoder", "refact"), PreTokenizer((r"\p{N}", _GPT2))),
    **dict.fromkeys(("smaug-bpe", "dbrx"), PreTokenizer((_LLAMA3,))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer((_QWEN2,))),
    "tekken": PreTokenizer((_TEKKEN,), takes_known_words_whole=True, adds_bos=True),
    "gpt-2": PreTokenizer((_GPT2,)),
}
"""A file stores only its pre-tokenizer's name, in tokenizer.ggml.pre."""


def read_tokenizer(header: Header, **options: Any) -> Any:
    """`options` go to transformers' tokenizer, and take precedence over the file."""
    model = header.get("tokenizer.ggml.model", str, "none")
    pre_name = header.get("tokenizer.ggml.pre", str, "default")
    if model == "llama":
        backend = _sentencepiece(header)
        adds_bos = True
    elif model == "gpt2" and pre_name in PRE_TOKENIZERS:
        backend = _byte_level(header, PRE_TOKENIZERS[pre_name])
        adds_bos = PRE_TOKENIZERS[pre_name].adds_bos
    else:
        raise GGUFError(
            f"Its tokenizer ({model[:40]}, {pre_name[:40]}) is not known. "
            f"Give {keyword('base_model')} the model's safetensors instead. "
            "In Python, you can also pass the original model's tokenizer to generate() as tokenizer=."
        )
    backend.add_tokens(_added_tokens(header))
    return PreTrainedTokenizerFast(tokenizer_object=backend, **_settings(header, adds_bos) | options)


def _added_tokens(header: Header) -> list[AddedToken]:
    """The tokens that are found in a text before the rest of it is cut."""
    tokens = header.get("tokenizer.ggml.tokens", list)
    added_types = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}
    added = []
    for text, token_type in zip(tokens, token_types(header), strict=True):
        if token_type in added_types:
            is_special = token_type != TokenType.USER_DEFINED
            added.append(AddedToken(text, normalized=False, special=is_special, rstrip=swallows_spaces(header, text)))
    return added


def _settings(header: Header, adds_bos: bool) -> dict[str, Any]:
    """The arguments of transformers' tokenizer."""
    tokens = header.get("tokenizer.ggml.tokens", list)
    settings: dict[str, Any] = {
        "chat_template": _chat_templates(header),
        "model_input_names": ["input_ids", "attention_mask"],
    }
    for argument, role in _ROLES.items():
        token = special_id(header, role, len(tokens))
        if token is not None:
            settings[argument] = tokens[token]
    settings["add_bos_token"] = header.get("tokenizer.ggml.add_bos_token", bool, adds_bos) and "bos_token" in settings
    settings["add_eos_token"] = header.get("tokenizer.ggml.add_eos_token", bool, False) and "eos_token" in settings
    return settings


def _vocabulary(header: Header) -> dict[str, int]:
    return {text: token for token, text in enumerate(header.get("tokenizer.ggml.tokens", list))}


def _byte_level(header: Header, pre_tokenizer: PreTokenizer) -> Tokenizer:
    vocabulary = _vocabulary(header)
    merges = []
    for merge in header.get("tokenizer.ggml.merges", list, []):
        left, _, right = merge.partition(" ")
        if left not in vocabulary or right not in vocabulary or left + right not in vocabulary:
            raise damaged("a merge has tokens that the vocabulary lacks")
        merges.append((left, right))
    backend = Tokenizer(BPE(vocabulary, merges, ignore_merges=pre_tokenizer.takes_known_words_whole))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(header: Header) -> Tokenizer:
    tokens = header.get("tokenizer.ggml.tokens", list)
    vocabulary = _vocabulary(header)
    types = per_token(header, "token_type", TokenType.NORMAL)
    scores = per_token(header, "scores", 0)
    best_first = sorted(range(len(tokens)), key=lambda token: -scores[token])
    pieces = [tokens[token] for token in best_first if types[token] == TokenType.NORMAL]
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    merges = _implied_merges(pieces, vocabulary)
    backend = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))

    normalizing: list[Any] = [normalizers.Replace(" ", _SPACE_MARK)]
    decoding = [decoders.Replace(_SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    if header.get("tokenizer.ggml.add_space_prefix", bool, True):
        normalizing.insert(0, normalizers.Prepend(_SPACE_MARK))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(normalizing)
    backend.decoder = decoders.Sequence(decoding)
    return backend


def _implied_merges(pieces: list[str], vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece stores no merges. Any two tokens merge if they spell a piece, and an earlier piece goes first."""
    merges = []
    for piece in pieces:
        if len(piece) > _MAX_PIECE_LENGTH:  # trying all cuts takes time in the square of the length
            continue
        for cut in range(1, len(piece)):
            if piece[:cut] in vocabulary and piece[cut:] in vocabulary:
                merges.append((piece[:cut], piece[cut:]))
    return merges


def _chat_templates(header: Header) -> str | dict[str, str] | None:
    """The file's one chat template, or its several templates by their names."""
    default = header.get("tokenizer.chat_template", str, None)
    names = header.get("tokenizer.chat_templates", list, [])
    if not names:
        return default
    templates = {name: header.get(f"tokenizer.chat_template.{name}", str) for name in names}
    if default:
        templates["default"] = default
    return templates
