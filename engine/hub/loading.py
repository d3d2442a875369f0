"""Where a backbone is: in a folder, on the Hub, in a GGUF file or behind a LoRA. A `Source` hands out its parts."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..architectures.registry import fix_config
from ..disk_cache import digest, label_with
from ..extras import require
from ..model.architecture import check_attention
from ..model.vision import is_vision_model, no_vision_encoder
from ..spelling import argument, keyword
from .backbone_config import load_config, load_generation_config
from .backbone_weights import StoredBackbone
from .checkpoint import WEIGHTS_NAME
from .fingerprint import fingerprint, fingerprint_of_bytes
from .gguf_config import read_config, read_sampling_settings
from .gguf_file import GGUFError, Header, read_header
from .gguf_location import advice_on_gguf_files, commit_of, download, resolve_tag
from .gguf_names import is_gguf, parse_tag
from .gguf_tokenizer import read_tokenizer
from .gguf_weights import read_model
from .load_options import SHARED_HUB_OPTIONS, allows_cpu_only, refuse_unused, take_dtype
from .lora import LORA_CONFIG, Lora
from .paths import looks_like_path
from .quantizer import check_quantizable
from .recognition import is_repository
from .repository_files import UnusableFileError, find_file, weight_files
from .tokenizer import load_processor, load_tokenizer

_GGUF_STAMP = "gguf:"
_LORA_STAMP = "lora:"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Source:
    """A backbone in safetensors. `name` is its folder or Hub id, and `hub` has the options to fetch it with."""

    name: str
    hub: dict[str, Any]
    trust_code: bool = False

    @classmethod
    def take(cls, kwargs: dict[str, Any], config: Any, repository: str, hub: dict[str, Any]) -> "Source":
        """Return the backbone that `kwargs` asks for, or else the one in the `config` of our `repository`.

        The options that say which one are removed from `kwargs`.
        """
        recorded = config.base_model_name_or_path
        name = kwargs.pop("base_model", None)
        revision = kwargs.pop("base_revision", None)
        if name is None and not recorded:
            raise OSError(f"{repository}'s config.json names no backbone. Give {keyword('base_model')}.")
        if name is None or str(name) == recorded:
            beside_config = Path(repository, hub.get("subfolder", ""), recorded)
            name = beside_config if Path(repository).is_dir() and beside_config.exists() else recorded
            revision = revision or config.base_model_revision
        if gguf_file := kwargs.pop("gguf_file", None):
            if not isinstance(gguf_file, str | Path) or not is_gguf(Path(name, gguf_file)):
                raise ValueError(f"gguf_file must be the name of a .gguf file in base_model, not {gguf_file!r}.")
            name = Path(name, gguf_file).as_posix()
        return cls.at(name, revision, hub, kwargs.pop("trust_base_code", False))

    @classmethod
    def at(cls, name: str | Path, revision: str | None, hub: dict[str, Any], trust_code: bool = False) -> "Source":
        """Return the right kind of source for a path or a Hub id."""
        options = {key: value for key, value in hub.items() if key in SHARED_HUB_OPTIONS}
        path = Path(name).expanduser()
        if path.is_dir():
            return _model_or_lora(str(path.resolve()), options, trust_code)
        if is_gguf(name) and path.is_file():
            # Only the folder is resolved, because the file may be a link to a blob of another name.
            return GGUFSource(str(path.parent.resolve() / path.name), options)
        if revision:
            options["revision"] = revision
        if tagged := parse_tag(name):
            with GGUFSource(str(name), options)._explained():
                return cls.at(resolve_tag(tagged, options), revision, hub)
        if is_gguf(name):
            return GGUFSource(str(name), options)
        return _model_or_lora(str(name), options, trust_code)

    @property
    def base(self) -> "Source":
        """The model that a LoRA was trained on. Any other source is its own base."""
        return self

    def cache_label(self, precision: object) -> str:
        """Name the backbone for the disk cache. `precision` is the value of `quantize=`, or else the dtype."""
        return label_with(self.name, precision)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Name the backbone in errors, and add the advice that fits their cause."""
        try:
            yield
        except GGUFError as error:
            raise OSError(f"The backbone {self.name} can't be used. {error}") from error
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise ValueError(
                    f"The backbone {self.name} has code of its own. "
                    f"If you trust it, pass {keyword('trust_base_code', True)}."
                ) from error
            if type(error) is ValueError:
                raise ValueError(f"The backbone {self.name} can't be used. {error}") from error
            if isinstance(error, UnusableFileError) or Path(self.name).is_dir():
                raise OSError(f"The backbone {self.name} can't be used. {error}") from error
            raise OSError(
                f"The backbone {self.name} can't be downloaded or read: {error}\n"
                "Check its name, the network and your token, "
                f"or give {keyword('base_model')} a folder that holds a copy."
            ) from error

    def _check_location(self) -> None:
        """Refuse a path that is not a folder, which would otherwise be taken for a Hub id."""
        path = Path(self.name).expanduser()
        if path.is_file():
            raise UnusableFileError(
                "It is a file that does not begin as a GGUF file does. Give the folder that holds its config.json."
            )
        if not path.is_dir() and (looks_like_path(self.name) or len(path.parts) > 2):
            raise UnusableFileError("There is no such folder. Give its path, or on the Hub owner/repository.")
        if not path.is_dir() and ":" in self.name:
            raise UnusableFileError(
                "A tag must follow a folder or a Hub id, as in owner/repository:Q4_K_M. "
                "For one of Ollama's models, give the path that `ollama show --modelfile` prints after FROM."
            )

    def whole_config(self) -> Any:
        """Return the backbone's config. A vision model's has the language model's inside it."""
        with self._explained():
            self._check_location()
            try:
                return load_config(self.name, self.hub, self.trust_code)
            except FileNotFoundError as error:
                if advice := advice_on_gguf_files(self.name, self.hub):
                    raise UnusableFileError(f"{error} {advice}") from error
                raise

    def config(self) -> Any:
        """Return the language model's config."""
        return self.whole_config().get_text_config()

    def diffusion_file(self) -> Path | None:
        """Return the backbone's own diffusion.safetensors, which only a merged checkpoint has."""
        with self._explained():
            self._check_location()
            return find_file(self.name, WEIGHTS_NAME, self.hub)

    def fingerprint(self) -> str:
        tied = getattr(self.whole_config(), "tie_word_embeddings", False)
        with self._explained():
            return fingerprint(weight_files(self.name, self.hub), tied, self.name)

    def has_fingerprint(self, stamp: object) -> bool:
        return self.fingerprint() == stamp

    def commit(self) -> str | None:
        """Return the Hub commit that this source stands for now, so that it can be pinned. A folder has none."""
        if Path(self.name).is_dir():
            return None
        file = find_file(self.name, "config.json", self.hub)
        return file.parent.name if file else None

    def tokenizer(self, **kwargs: Any) -> Any:
        with self._explained():
            self._check_location()
            return load_tokenizer(self.name, self.hub, self.trust_code, kwargs)

    def processor(self, **kwargs: Any) -> Any:
        if not is_vision_model(self.whole_config()):
            raise no_vision_encoder()
        require("PIL", "vision")
        with self._explained():
            return load_processor(self.name, self.hub, self.trust_code, kwargs)

    def model(self, **kwargs: Any) -> Any:
        """Load the backbone. `quantize` is our own option, and the others are those of transformers."""
        return self._load(kwargs)

    def _load(self, kwargs: dict[str, Any], lora: Lora | None = None) -> Any:
        check_attention(kwargs.get("attn_implementation"))
        if kwargs.pop("use_safetensors", None) is False:
            raise ValueError("use_safetensors=False is refused, because pickles can run code. Leave it out.")
        precision = kwargs.pop("quantize", None)
        dtype = take_dtype(kwargs)
        config = self._take_config(kwargs)
        if precision is not None:  # The stored values are what is rounded, so the dtype plays no part.
            check_quantizable(precision, config, allows_cpu_only(kwargs.pop("device_map", None)))
            refuse_unused(kwargs, f"{argument('quantize')}, which decides how the weights are held")
        with self._explained():
            stored = StoredBackbone(self.name, self.hub, self.trust_code, config, lora)
            if precision is None:
                return stored.load(dtype=dtype, **kwargs)
        return stored.load_quantized(precision)

    def _take_config(self, kwargs: dict[str, Any]) -> Any:
        """As in transformers, an option with the name of a setting overrides it. Those are removed from `kwargs`."""
        config = kwargs.pop("config", None)
        if config is not None:
            return fix_config(config)
        config = self.whole_config()
        names = [name for name in kwargs if name != "quantization_config" and hasattr(config, name)]
        if not names:
            return config
        with self._explained():
            return load_config(self.name, self.hub, self.trust_code, **{name: kwargs.pop(name) for name in names})


@dataclass(frozen=True)
class GGUFSource(Source):
    """A backbone in a GGUF file. `name` is the file's path, or "owner/repository/file.gguf" on the Hub."""

    @contextmanager
    def _reading(self) -> Iterator[Header]:
        try:
            yield read_header(self.file)
        except GGUFError as error:
            raise OSError(f"The backbone {self.name} can't be used. {error}") from error

    @cached_property
    def file(self) -> Path:
        """The local path. It is looked for only once, or `force_download` would fetch it for every question."""
        if Path(self.name).is_file():
            return Path(self.name)
        with self._explained():
            return download(self.name, self.hub)

    def whole_config(self) -> Any:
        with self._reading() as header:
            return read_config(header)

    def cache_label(self, precision: object) -> str:
        """A file's precision is the type that most of its bytes have."""
        sizes: Counter[str] = Counter()
        with self._reading() as header:
            for tensor in header.tensors.values():
                sizes[tensor.type.name] += tensor.size
        return label_with(self.name, max(sizes, key=sizes.__getitem__))

    def diffusion_file(self) -> None:
        return None

    def fingerprint(self) -> str:
        with self._reading() as header:
            return _GGUF_STAMP + fingerprint_of_bytes(header.files, self.name)

    def has_fingerprint(self, stamp: object) -> bool:
        """The file is only read if the stamp was taken from a GGUF file."""
        return str(stamp).startswith(_GGUF_STAMP) and self.fingerprint() == stamp

    def commit(self) -> str | None:
        return None if Path(self.name).is_file() else commit_of(self.name, self.file)

    def tokenizer(self, **kwargs: Any) -> Any:
        with self._reading() as header:
            return read_tokenizer(header, **{"name_or_path": self.name} | kwargs)

    def model(self, **kwargs: Any) -> Any:
        attention = kwargs.pop("attn_implementation", None)
        check_attention(attention)
        device_map = kwargs.pop("device_map", None)
        if not allows_cpu_only(device_map):
            raise ValueError(
                f"A GGUF file runs on the CPU only, and {argument('device_map')} is {device_map!r}. "
                f"Pass {keyword('device_map', 'cpu')}, or give {keyword('base_model')} the model's safetensors."
            )
        refuse_unused(kwargs, "a GGUF file, which is used as it is")
        with self._reading() as header:
            model = read_model(header, read_config(header), self.name, attn_implementation=attention)
            for name, value in read_sampling_settings(header).items():
                setattr(model.generation_config, name, value)
        model.name_or_path = self.name
        model.config.name_or_path = self.name
        return model


@dataclass(frozen=True)
class LoraSource(Source):
    """A LoRA's base model, with the LoRA merged in. `name` is the LoRA's folder or Hub id."""

    @cached_property
    def _lora(self) -> Lora:
        require("peft", "lora")  # so that its absence shows before the base model is downloaded
        with self._explained():
            return Lora(self.name, self.hub)

    @cached_property
    def base(self) -> Source:
        lora = self._lora
        base = Source.at(lora.base_name, lora.base_revision, self.hub, self.trust_code)
        with self._blaming_base():
            if type(base) is not Source or is_repository(base.name, **base.hub):
                raise OSError("That is a GGUF file, a LoRA or a Diffusion LFM repository, and not a plain backbone.")
            base.whole_config()
        return base

    @contextmanager
    def _blaming_base(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"The LoRA {self.name} names {self._lora.base_name} as its base model. {error}\nSet "
                f"base_model_name_or_path in its {LORA_CONFIG} to the safetensors of the model that it was trained on."
            ) from error

    def whole_config(self) -> Any:
        return self._lora.merged_config(self.base.whole_config())

    def diffusion_file(self) -> Path | None:
        return self.base.diffusion_file()

    def fingerprint(self) -> str:
        return _LORA_STAMP + digest(self.base.fingerprint(), fingerprint_of_bytes(self._lora.files, self.name))

    def has_fingerprint(self, stamp: object) -> bool:
        return str(stamp).startswith(_LORA_STAMP) and self.fingerprint() == stamp

    def commit(self) -> str | None:
        return None if Path(self.name).is_dir() else self._lora.files[0].parent.name

    def tokenizer(self, **kwargs: Any) -> Any:
        """A LoRA that brings a tokenizer may have added tokens, or another chat template."""
        with self._explained():
            has_tokenizer = any(find_file(self.name, name, self.hub) for name in _VOCABULARY_FILES)
        return super().tokenizer(**kwargs) if has_tokenizer else self.base.tokenizer(**kwargs)

    def processor(self, **kwargs: Any) -> Any:
        return self.base.processor(**kwargs | {"tokenizer": kwargs.get("tokenizer") or self.tokenizer()})

    def model(self, **kwargs: Any) -> Any:
        model = self.base._load(kwargs, self._lora)
        with self._explained():
            model.generation_config = load_generation_config(self.name, self.hub) or model.generation_config
        return model


def _model_or_lora(name: str, hub: dict[str, Any], trust_code: bool) -> Source:
    with suppress(OSError):  # If it can't be reached, the first question about it says so, and gives advice.
        if find_file(name, LORA_CONFIG, hub):
            return LoraSource(name, hub, trust_code)
    return Source(name, hub, trust_code)
