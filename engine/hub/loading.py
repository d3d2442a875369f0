"""Finding and loading the backbone."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
)

from ..disk_cache import file_identity
from ..extras import require
from ..model.architecture import check_architecture, check_attention
from ..model.precision import cpu_has_bf16
from ..model.vision import NO_VISION_ENCODER, is_vision_model
from .checkpoint import WEIGHTS_NAME
from .fingerprint import fingerprint
from .gguf_config import read_config
from .gguf_file import GGUFError, Header, check_whole, is_gguf, read_header
from .gguf_tokenizer import read_tokenizer
from .gguf_weights import read_model
from .quantizer import Quantizer, check_quantizable, quantized_copy
from .repository_files import find_file, weight_files
from .tensor_cache import map_converted
from .tokenizer import load_processor, load_tokenizer

SHARED_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
MAX_WIDENED_PARAMETERS = 500_000_000  # parameters
_AUTOMATIC = ("auto", "balanced", "sequential")
# What the Auto classes and pipelines add for their own use.
_INTERNAL = (
    *("_from_auto", "_from_pipeline", "_commit_hash", "adapter_kwargs", "code_revision", "name_or_path"),
    "trust_remote_code",
)


def take_hub_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Remove the options that locate our own repository from `kwargs`, and return them."""
    for name in _INTERNAL:
        kwargs.pop(name, None)
    found = {name: kwargs.pop(name, None) for name in (*SHARED_HUB_OPTIONS, "revision", "subfolder")}
    return {name: value for name, value in found.items() if value is not None}


@dataclass(frozen=True)
class Source:
    """Where a backbone is, and how to fetch it."""

    name: str
    hub: dict[str, Any]
    trust_code: bool = False

    @classmethod
    def take(cls, kwargs: dict[str, Any], config: Any, repository: str, hub: dict[str, Any]) -> "Source":
        """The backbone that `kwargs` asks for, or else the config's. Removes the options that say so."""
        own = config.base_model_name_or_path
        name, revision = kwargs.pop("base_model", None), kwargs.pop("base_revision", None)
        if name is None and not own:
            raise OSError(f"{repository}'s config.json names no backbone. Give base_model=.")
        if name is None or str(name) == own:
            name, revision = own, revision or config.base_model_revision
            if Path(repository).is_dir() and (beside := Path(repository, hub.get("subfolder", ""), own)).exists():
                name = beside
        if file := kwargs.pop("gguf_file", None):
            if not isinstance(file, str | Path) or not is_gguf(file):
                raise ValueError(f"gguf_file must be the name of a .gguf file in base_model, not {file!r}.")
            name = Path(name, file).as_posix()
        return cls.at(name, revision, hub, kwargs.pop("trust_base_code", False))

    @classmethod
    def at(cls, name: str | Path, revision: str | None, hub: dict[str, Any], trust_code: bool = False) -> "Source":
        shared = {key: value for key, value in hub.items() if key in SHARED_HUB_OPTIONS}
        if (path := Path(name).expanduser()).is_dir():
            return cls(str(path.resolve()), shared, trust_code)
        if is_gguf(name) and path.is_file():  # the file itself may be a link to a blob of another name
            return GGUFSource(str(path.parent.resolve() / path.name), shared)
        kind = GGUFSource if is_gguf(name) else cls
        return kind(str(name), shared | ({"revision": revision} if revision else {}), trust_code)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise ValueError(
                    f"The backbone {self.name} has code of its own. If you trust it, pass trust_base_code=True."
                ) from error
            if type(error) is ValueError:
                raise ValueError(f"The backbone {self.name} can't be used. {error}") from error
            raise OSError(
                f"The backbone {self.name} can't be downloaded or read: {error}\n"
                "Check its name, the network and your token, or give base_model= a folder that holds a copy."
            ) from error

    def whole_config(self) -> Any:
        with self._explained():
            if Path(self.name).is_dir() and not Path(self.name, "config.json").is_file():
                raise OSError("the folder has no config.json.")
            config = AutoConfig.from_pretrained(self.name, trust_remote_code=self.trust_code, **self.hub)
        check_architecture(config.text_config if is_vision_model(config) else config)
        return config

    def config(self) -> Any:
        """The language model's."""
        return self.whole_config().get_text_config()

    def diffusion_file(self) -> Path | None:
        with self._explained():
            return find_file(self.name, WEIGHTS_NAME, self.hub)

    def fingerprint(self) -> str:
        tied = getattr(self.whole_config(), "tie_word_embeddings", False)
        with self._explained():
            return fingerprint(weight_files(self.name, self.hub), tied)

    def has_fingerprint(self, stamp: object) -> bool:
        return self.fingerprint() == stamp

    def commit(self) -> str | None:
        """The Hub commit that this source stands for now, to pin it."""
        file = None if Path(self.name).is_dir() else find_file(self.name, "config.json", self.hub)
        return file.parent.name if file else None

    def tokenizer(self, **kwargs: Any) -> Any:
        with self._explained():
            return load_tokenizer(self.name, self.hub, self.trust_code, kwargs)

    def processor(self, **kwargs: Any) -> Any:
        if not is_vision_model(self.whole_config()):
            raise ValueError(NO_VISION_ENCODER)
        require("PIL", "vision")
        with self._explained():
            return load_processor(self.name, self.hub, self.trust_code, kwargs)

    def model(self, **kwargs: Any) -> Any:
        check_attention(kwargs.get("attn_implementation"))
        if kwargs.pop("use_safetensors", None) is False:
            raise ValueError("use_safetensors=False is refused, because pickles can run code. Leave it out.")
        config = self.whole_config()
        if (precision := kwargs.pop("quantize", None)) is not None:
            return self._quantized(config, precision, kwargs)
        dtypes = (kwargs.pop("dtype", None), kwargs.pop("torch_dtype", None))
        dtype = next((dtype for dtype in dtypes if dtype not in (None, "auto")), "auto")
        with self._explained():
            files = weight_files(self.name, self.hub)
            as_stored = dtype in ("auto", config.dtype, str(config.dtype).removeprefix("torch."))
            if dtype == "auto" and _should_widen(config, files, kwargs):
                dtype = torch.float32
            model = (AutoModelForImageTextToText if is_vision_model(config) else AutoModelForCausalLM).from_pretrained(
                self.name, dtype=dtype, use_safetensors=True, trust_remote_code=self.trust_code, **self.hub, **kwargs
            )
        if as_stored and _places(kwargs.get("device_map")) == {"cpu"}:
            map_converted(model, self.name, [file_identity(file) for file in files])
        return model

    def _quantized(self, config: Any, precision: str, kwargs: dict[str, Any]) -> Any:
        """Straight from the files, so that the original is never whole in memory."""
        placement = kwargs.pop("device_map", None)
        check_quantizable(precision, config, placement in _AUTOMATIC or _places(placement) == {"cpu"})
        for name in ("dtype", "torch_dtype"):  # the stored values are what is rounded
            kwargs.pop(name, None)
        _refuse_others(kwargs, "quantize, which decides how the weights are held")
        with self._explained():
            files = weight_files(self.name, self.hub)
            identity = [file_identity(file) for file in files], config.to_json_string()
        if is_vision_model(
            config
        ):  # transformers finds the tower's tensors, and in their stored dtype it only maps them
            return quantized_copy(self.model(dtype=config.dtype), precision, self.name, identity)
        with self._explained():
            tensors = {name: tensor for file in files for name, tensor in _mapped(file).items()}
            quantizer = Quantizer(config, tensors, self.name, identity)
            has_settings = find_file(self.name, "generation_config.json", self.hub)
            settings = GenerationConfig.from_pretrained(self.name, **self.hub) if has_settings else None
        model = quantizer.model(precision)
        model.name_or_path, model.generation_config = self.name, settings or model.generation_config
        return model


@dataclass(frozen=True)
class GGUFSource(Source):
    """`name` is a file's path, or "owner/repository/file.gguf" on the Hub."""

    @contextmanager
    def _reading(self) -> Iterator[Header]:
        require("gguf", "gguf")
        try:
            check_whole(self.name)
            yield read_header(self._file)
        except GGUFError as error:
            raise OSError(f"The backbone {self.name} can't be used. {error}") from error

    @cached_property
    def _file(self) -> Path:
        """Found once, or force_download would fetch it for every question."""
        if (path := Path(self.name)).is_file():
            return path
        found, parts = None, self.name.split("/", 2)
        if len(parts) == 3 and not (self.name.startswith(("/", ".", "~")) or path.parent.is_dir()):
            with self._explained():
                found = find_file("/".join(parts[:2]), parts[2], self.hub)
        if found is None:
            raise GGUFError("There is no such file. Give its path, or on the Hub owner/repository/file.gguf.")
        return found

    def whole_config(self) -> Any:
        with self._reading() as header:
            return read_config(header)

    def diffusion_file(self) -> None:
        return None

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        with self._reading() as header, header.path.open("rb") as file:
            while piece := file.read(1 << 20):
                digest.update(piece)
        return f"gguf:{digest.hexdigest()}"

    def has_fingerprint(self, stamp: object) -> bool:
        return str(stamp).startswith("gguf:") and self.fingerprint() == stamp  # the file is read only if it may be

    def commit(self) -> str | None:
        with self._reading() as header:
            return None if Path(self.name).is_file() else header.path.parents[self.name.count("/") - 2].name

    def tokenizer(self, **kwargs: Any) -> Any:
        with self._reading() as header:
            return read_tokenizer(header, **{"name_or_path": self.name} | kwargs)

    def model(self, **kwargs: Any) -> Any:
        attention, placement = kwargs.pop("attn_implementation", None), kwargs.pop("device_map", None)
        check_attention(attention)
        if placement not in _AUTOMATIC and _places(placement) != {"cpu"}:
            raise ValueError(
                f"A GGUF file runs on the CPU only, and device_map is {placement!r}. "
                "Pass device_map='cpu' (--device-map cpu), or give base_model= the model's safetensors."
            )
        _refuse_others(kwargs, "a GGUF file, which is used as it is")
        with self._reading() as header:
            model = read_model(header, read_config(header), attn_implementation=attention)
        model.name_or_path = model.config.name_or_path = self.name
        return model


def _mapped(path: Path) -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}


def _refuse_others(kwargs: dict[str, Any], beside: str) -> None:
    for name, value in kwargs.items():
        harmless = name in ("low_cpu_mem_usage", "use_safetensors", "offload_folder", "attn_implementation")
        if not (harmless or value is None or value in (False, "auto", "float32", torch.float32)):
            raise ValueError(f"{name}={value!r} has no meaning for {beside}. Leave it out.")


def _places(placement: Any) -> set[str]:
    """The devices that a device_map names. 0 is the first GPU."""
    if placement is None or (placement in _AUTOMATIC and not torch.accelerator.is_available()):
        return {"cpu"}
    return set(map(str, placement.values())) if isinstance(placement, dict) else {str(placement)}


def _should_widen(config: Any, files: list[Path], kwargs: dict[str, Any]) -> bool:
    """A CPU without bf16 instructions emulates them slowly, and a small model can afford fp32."""
    places = _places(kwargs.get("device_map"))
    quantised = kwargs.get("quantization_config") or getattr(config, "quantization_config", None)
    if config.dtype != torch.bfloat16 or quantised or not places <= {"cpu", "disk"} or cpu_has_bf16():
        return False
    parameters = 0
    for path in files:
        with safe_open(path, "pt") as file:
            parameters += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())
    return parameters <= MAX_WIDENED_PARAMETERS
