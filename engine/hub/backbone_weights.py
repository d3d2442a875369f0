"""Turning a backbone's safetensors files into a transformers model, as they are stored or quantised."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from ..disk_cache import MIN_CACHED_PARAMETERS, Entry, code_digest, file_identity
from ..model.precision import cpu_has_bf16
from ..model.vision import is_vision_model
from .backbone_check import REPORTING, check_by_trial_load, check_report, check_stored_tensors, is_prequantized
from .backbone_config import load_generation_config
from .lfm2_diffusion import tie_head_unless_stored
from .load_options import devices_of, take_dtype
from .lora import Lora
from .quantizer import Quantizer, quantized_copy
from .repository_files import open_tensors, weight_files
from .tensor_cache import map_converted

MAX_WIDENED_PARAMETERS = 500_000_000
"""Up to this size, a model in bf16 is loaded in fp32 on a CPU that would have to emulate bf16."""


class StoredBackbone:
    """A backbone's files, and perhaps a `lora` to merge into them. Making one downloads and checks them."""

    def __init__(
        self, repository: str, hub: dict[str, Any], trust_code: bool, config: Any, lora: Lora | None = None
    ) -> None:
        self.repository = repository
        self.hub = hub
        self.trust_code = trust_code
        self.config = config
        self.lora = lora
        self.label = lora.name if lora else repository
        self.auto_class = AutoModelForImageTextToText if is_vision_model(config) else AutoModelForCausalLM
        self.generation_config = load_generation_config(repository, hub)
        self.files = weight_files(repository, hub)
        self.identity = [file_identity(file) for file in self.files + (lora.files if lora else [])]
        self.tensors = self._map_tensors()
        self.parameter_count = sum(tensor.numel() for tensor in self.tensors.values())
        tie_head_unless_stored(config, self.tensors)
        self._check_once()

    def _check_once(self) -> None:
        """Checking takes a good part of a start, so a large backbone that has passed is remembered on disk."""
        key = self.identity, self.config.to_json_string(), self.trust_code, transformers.__version__, code_digest()
        entry = Entry("checked", self.label, key) if self.parameter_count >= MIN_CACHED_PARAMETERS else None
        if entry and entry.read():
            return
        self._check()
        if entry:
            entry.write(True)

    def _check(self) -> None:
        """Refuse the files unless they fit the config."""
        check_stored_tensors(self.config, self.tensors)
        # Other people's code may not run on the meta device. For that, the report of the real load has to do.
        has_trusted_code = bool(getattr(self.config, "auto_map", None) and self.trust_code)
        if not (is_prequantized(self.config) or has_trusted_code):
            check_by_trial_load(self.auto_class, self.repository, self.hub, self.config, self.files[0].parent)

    def _map_tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for path in self.files:
            with open_tensors(path) as file:
                tensors |= {name: file.get_tensor(name) for name in file.keys()}
        return tensors

    def load(self, **options: Any) -> Any:
        """Load the model with transformers, to whose `from_pretrained` the options go."""
        dtype = take_dtype(options)
        as_stored = dtype in ("auto", self.config.dtype, str(self.config.dtype).removeprefix("torch."))
        if dtype == "auto" and self._should_widen(options):
            dtype = torch.float32
        model = self._load_in(dtype, options)
        if as_stored and devices_of(options.get("device_map")) == {"cpu"}:
            map_converted(model, self.label, self.identity)
        return model

    def _load_in(self, dtype: Any, options: dict[str, Any]) -> Any:
        options = options | self.hub | REPORTING | {"use_safetensors": True, "trust_remote_code": self.trust_code}
        model, report = self.auto_class.from_pretrained(self.repository, config=self.config, dtype=dtype, **options)
        check_report(model, report)
        return self.lora.merge(model) if self.lora else model

    def _should_widen(self, options: dict[str, Any]) -> bool:
        if self.config.dtype != torch.bfloat16 or options.get("quantization_config") or is_prequantized(self.config):
            return False
        on_cpu = devices_of(options.get("device_map")) <= {"cpu", "disk"}
        return on_cpu and self.parameter_count <= MAX_WIDENED_PARAMETERS and not cpu_has_bf16()

    def load_quantized(self, precision: str) -> Any:
        """Round the weights straight from the files, so that the original is never whole in memory."""
        identity = (self.identity, self.config.to_json_string())
        if is_vision_model(self.config):
            # transformers has to find the vision encoder's tensors. In their stored dtype it only maps them.
            return quantized_copy(self._load_in(self.config.dtype, {}), precision, self.label, identity)
        config = self.lora.merged_config(self.config) if self.lora else self.config
        model = Quantizer(config, self._tensors_to_round, self.label, identity).model(precision)
        model.name_or_path = self.repository
        model.generation_config = self.generation_config or model.generation_config
        return model

    def _tensors_to_round(self) -> dict[str, Tensor]:
        if self.lora:
            return self._load_in(self.config.dtype or "auto", {}).state_dict()
        return self.tensors
