"""Loading a backbone's tokenizer or processor, so that it gives the ids of the repository's tokenizer.json.

AutoTokenizer builds the class that tokenizer_config.json names. Such a class takes only the vocabulary from
tokenizer.json, and cuts text by rules of its own. SmolLM2 names GPT2Tokenizer, for example, and so would lose its rule
for digits. We load the whole file instead, and take only the defaults from the named class.
"""

import inspect
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoProcessor, AutoTokenizer, TokenizersBackend
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name
from transformers.utils import is_protobuf_available, is_sentencepiece_available

from .repository_files import FETCH_AGAIN, UnusableFileError, blaming, find_file, read_json

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "chat_template.json", "chat_template.jinja")
_RULE_OPTIONS = ("add_prefix_space", "legacy", "tokenizer_type", "mistral_format")
"""A caller who changes one of these asks for other rules than the file's, which only the named class can build."""


def load_tokenizer(repository: str, hub: dict[str, Any], trust_code: bool, options: dict[str, Any]) -> Any:
    """`options` are the caller's keyword arguments for `from_pretrained`."""
    settings = _read_settings(repository, hub)
    if trust_code and _has_code(settings):
        return AutoTokenizer.from_pretrained(repository, trust_remote_code=True, **hub, **options)

    file = find_file(repository, "tokenizer.json", hub)
    wants_other_rules = any(options.get(name) not in (None, settings.get(name)) for name in _RULE_OPTIONS)
    if file and not wants_other_rules:
        with blaming(file.parent, _TOKENIZER_FILES):
            tokenizer = _load_whole_file(file, repository, hub | options)
            _take_class_defaults(tokenizer, _named_class(settings, file.parent), settings.keys() | options.keys())
        return tokenizer

    vocabulary = file or _find_other_vocabulary(repository, hub, settings)
    with blaming(vocabulary.parent, _TOKENIZER_FILES):
        return AutoTokenizer.from_pretrained(repository, trust_remote_code=trust_code, **hub, **options)


def load_processor(repository: str, hub: dict[str, Any], trust_code: bool, options: dict[str, Any]) -> Any:
    """Load a vision backbone's processor around the tokenizer that `load_tokenizer` gives."""
    if options.get("tokenizer") is None:
        options = options | {"tokenizer": load_tokenizer(repository, hub, trust_code, options)}
    file = find_file(repository, "processor_config.json", hub) or find_file(repository, "preprocessor_config.json", hub)
    if file is None:
        raise FileNotFoundError(f"processor_config.json and preprocessor_config.json are both missing. {FETCH_AGAIN}")
    with blaming(file.parent, _PROCESSOR_FILES):
        return AutoProcessor.from_pretrained(repository, trust_remote_code=trust_code, **hub, **options)


def _read_settings(repository: str, hub: dict[str, Any]) -> dict[str, Any]:
    file = find_file(repository, "tokenizer_config.json", hub)
    settings = read_json(file) if file else {}
    max_length = settings.get("model_max_length")
    if not isinstance(max_length, int | float | None):  # transformers would only fail on it when it encodes a text.
        raise UnusableFileError(f"In {file}, model_max_length must be a number, not {max_length!r}. Correct it.")
    return settings


def _has_code(settings: dict[str, Any]) -> bool:
    """Whether the repository brings a tokenizer class. Older files list it without the name of the Auto class."""
    auto_map = settings.get("auto_map")
    return "AutoTokenizer" in auto_map if isinstance(auto_map, dict) else bool(auto_map)


def _load_whole_file(file: Path, repository: str, options: dict[str, Any]) -> Any:
    try:
        return TokenizersBackend.from_pretrained(repository, **options)
    except Exception:
        _check_tokenizer_file(file)  # Parsing it once more is slow, so that is only done to explain a failure.
        raise


def _check_tokenizer_file(file: Path) -> None:
    try:
        Tokenizer.from_file(str(file))
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise UnusableFileError(f"{file} does not describe a tokenizer ({error}). {FETCH_AGAIN}") from error


def _find_other_vocabulary(repository: str, hub: dict[str, Any], settings: dict[str, Any]) -> Path:
    """Find a file from which transformers can build a tokenizer where there is no tokenizer.json.

    Without one it would ask for sentencepiece, or silently build an empty tokenizer.
    """
    merges = find_file(repository, "merges.txt", hub)
    vocabulary = find_file(repository, "vocab.json", hub)
    if merges and vocabulary and _named_class(settings, vocabulary.parent) is not TokenizersBackend:
        return vocabulary
    if tekken := find_file(repository, "tekken.json", hub):
        return tekken
    if sentencepiece_model := find_file(repository, "tokenizer.model", hub):
        if not (is_sentencepiece_available() and is_protobuf_available()):
            raise FileNotFoundError(
                "tokenizer.json is missing. Download it, or to build it from tokenizer.model, run: "
                "pip install sentencepiece protobuf"
            )
        return sentencepiece_model
    if _has_code(settings):
        raise ValueError("Its tokenizer needs trust_remote_code.")
    raise FileNotFoundError(f"tokenizer.json is missing. {FETCH_AGAIN}")


def _named_class(settings: dict[str, Any], folder: Path) -> type:
    """Return the class that tokenizer_config.json names, or else the usual one for the model's type."""
    name = settings.get("tokenizer_class")
    if name is None and (folder / "config.json").is_file():
        name = TOKENIZER_MAPPING_NAMES.get(read_json(folder / "config.json").get("model_type"))
    named = tokenizer_class_from_name(name.removesuffix("Fast")) if name else None
    return named if named and issubclass(named, TokenizersBackend) else TokenizersBackend


def _take_class_defaults(tokenizer: Any, named_class: type, stated: set[str]) -> None:
    """Give the tokenizer the named class's defaults, for the settings that neither its files nor the caller state.

    They also go into `init_kwargs`, which is what `save_pretrained` writes.
    """
    defaults = {name: getattr(named_class, name) for name in ("padding_side", "truncation_side", "model_input_names")}
    for name, parameter in inspect.signature(named_class.__init__).parameters.items():  # type: ignore[misc]
        is_token = name in tokenizer.SPECIAL_TOKENS_ATTRIBUTES and isinstance(parameter.default, str)
        if is_token and tokenizer.backend_tokenizer.token_to_id(parameter.default) is not None:
            defaults[name] = parameter.default
    for name, default in defaults.items():
        if name not in stated and name not in tokenizer.init_kwargs and getattr(tokenizer, name) != default:
            setattr(tokenizer, name, default)
            tokenizer.init_kwargs[name] = default
