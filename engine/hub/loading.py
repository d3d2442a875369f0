"""Where a backbone is: in a folder, on the Hub, or in a GGUF file. A `Source` hands out its parts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..architectures.registry import fix_config
from ..extras import require
from ..model.architecture import check_attention
from ..model.vision import NO_VISION_ENCODER, is_vision_model
from .backbone_config import load_config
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
from .quantizer import check_quantizable
from .repository_files import UnusableFileError, find_file, looks_like_path, weight_files
from .tokenizer import load_processor, load_tokenizer

_GGUF_STAMP = "gguf:"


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
            raise OSError(f"{repository}'s config.json names no backbone. Give base_model=.")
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
            return cls(str(path.resolve()), options, trust_code)
        if is_gguf(name) and path.is_file():
            # Only the folder is resolved, because the file may be a link to a blob of another name.
            return GGUFSource(str(path.parent.resolve() / path.name), options)
        if revision:
            options["revision"] = revision
        if tagged := parse_tag(name):
            with GGUFSource(str(name), options)._explained():
                return cls.at(resolve_tag(tagged, options), revision, hub)
        kind = GGUFSource if is_gguf(name) else cls
        return kind(str(name), options, trust_code)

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
                    f"The backbone {self.name} has code of its own. If you trust it, pass trust_base_code=True."
                ) from error
            if type(error) is ValueError:
                raise ValueError(f"The backbone {self.name} can't be used. {error}") from error
            if isinstance(error, UnusableFileError) or Path(self.name).is_dir():
                raise OSError(f"The backbone {self.name} can't be used. {error}") from error
            raise OSError(
                f"The backbone {self.name} can't be downloaded or read: {error}\n"
                "Check its name, the network and your token, or give base_model= a folder that holds a copy."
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
            return fingerprint(weight_files(self.name, self.hub), tied)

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
            raise ValueError(NO_VISION_ENCODER)
        require("PIL", "vision")
        with self._explained():
            return load_processor(self.name, self.hub, self.trust_code, kwargs)

    def model(self, **kwargs: Any) -> Any:
        """Load the backbone. `quantize` is our own option, and the others are those of transformers."""
        check_attention(kwargs.get("attn_implementation"))
        if kwargs.pop("use_safetensors", None) is False:
            raise ValueError("use_safetensors=False is refused, because pickles can run code. Leave it out.")
        precision = kwargs.pop("quantize", None)
        dtype = take_dtype(kwargs)
        config = self._take_config(kwargs)
        if precision is not None:  # The stored values are what is rounded, so the dtype plays no part.
            check_quantizable(precision, config, allows_cpu_only(kwargs.pop("device_map", None)))
            refuse_unused(kwargs, "quantize, which decides how the weights are held")
        with self._explained():
            stored = StoredBackbone(self.name, self.hub, self.trust_code, config)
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
            yield read_header(self._file)
        except GGUFError as error:
            raise OSError(f"The backbone {self.name} can't be used. {error}") from error

    @cached_property
    def _file(self) -> Path:
        """The file is looked for only once, or `force_download` would fetch it for every question."""
        if Path(self.name).is_file():
            return Path(self.name)
        with self._explained():
            return download(self.name, self.hub)

    def whole_config(self) -> Any:
        with self._reading() as header:
            return read_config(header)

    def diffusion_file(self) -> None:
        return None

    def fingerprint(self) -> str:
        with self._reading() as header:
            return _GGUF_STAMP + fingerprint_of_bytes(header.files)

    def has_fingerprint(self, stamp: object) -> bool:
        """The file is only read if the stamp was taken from a GGUF file."""
        return str(stamp).startswith(_GGUF_STAMP) and self.fingerprint() == stamp

    def commit(self) -> str | None:
        return None if Path(self.name).is_file() else commit_of(self.name, self._file)

    def tokenizer(self, **kwargs: Any) -> Any:
        with self._reading() as header:
            return read_tokenizer(header, **{"name_or_path": self.name} | kwargs)

    def model(self, **kwargs: Any) -> Any:
        attention = kwargs.pop("attn_implementation", None)
        check_attention(attention)
        device_map = kwargs.pop("device_map", None)
        if not allows_cpu_only(device_map):
            raise ValueError(
                f"A GGUF file runs on the CPU only, and device_map is {device_map!r}. "
                "Pass device_map='cpu', or give base_model= the model's safetensors."
            )
        refuse_unused(kwargs, "a GGUF file, which is used as it is")
        with self._reading() as header:
            model = read_model(header, read_config(header), attn_implementation=attention)
            for name, value in read_sampling_settings(header).items():
                setattr(model.generation_config, name, value)
        model.name_or_path = self.name
        model.config.name_or_path = self.name
        return model
