"""The model that the Auto classes load: a backbone, and what diffusion.safetensors adds to it."""

import copy
import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    GenerationMixin,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutputWithPast

from .auto import DiffusionLFMForCausalLM as StandIn
from .auto import read_code
from .configuration_diffusion_lfm import MERGED_DEFAULTS, DiffusionLFMConfig
from .engine.checks import choice, integer
from .engine.conventions import check_ids
from .engine.decode.options import DEFAULT_NEW_TOKENS, ModelLimits, check_settings
from .engine.drafters.context import CONTEXT, LONGEST
from .engine.hub.adapter import BorrowedAdapter, load_named_drafter
from .engine.hub.checkpoint import WEIGHTS_NAME, Weights, find_file, read_weights
from .engine.hub.dspark import BlockWeights
from .engine.hub.formats import check_format
from .engine.hub.loading import Source, take_hub_options
from .engine.hub.quantizer import PRECISIONS, check_quantizable, quantized_copy
from .engine.hub.repository import push_repository, save_repository
from .engine.hub.shipped_adapters import ShippedAdapters
from .engine.images import read_image
from .engine.model.architecture import check_attention, context_length
from .engine.model.backbone import Backbone, execution_device
from .engine.model.denoiser import Denoiser
from .engine.model.quantized import is_quantized
from .engine.model.vision import is_vision_model
from .engine.runtime import Parts, Runtime
from .engine.scoring import all_logits
from .generation_utils import DiffusionGenerationMixin


class DiffusionLFMForCausalLM(DiffusionGenerationMixin, PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """`backbone` is the causal LM or the vision model, and calling the model is its ordinary forward.

    `added` is an adapter's denoiser or a merged checkpoint's mask embedding. It is None when `weights` were trained
    for another backbone: they are then kept for saving, and never run. A published `drafter` takes over the drafting,
    and another repository's adapter takes the place of `added`. With none of these, drafts come from the context.
    """

    config_class = DiffusionLFMConfig
    _supports_sdpa = True
    read_image = staticmethod(read_image)

    def __init__(
        self,
        config: DiffusionLFMConfig,
        backbone: Any,
        added: Denoiser | Tensor | None = None,
        weights: Weights | None = None,
        source: Source | None = None,
        drafter: BlockWeights | BorrowedAdapter | None = None,
    ) -> None:
        super().__init__(config)
        self.backbone, self.source = backbone, source
        self.metadata = weights.metadata if weights else {}
        self.unused = weights.tensors if weights and added is None else {}
        device = Backbone(backbone).device  # which also refuses an unsupported backbone
        text, self.reads_images = backbone.config.get_text_config(), is_vision_model(backbone.config)
        self.denoiser = added.to(device).requires_grad_(False) if isinstance(added, Denoiser) else None
        self.mask_embedding = nn.Parameter(added.to(device), requires_grad=False) if isinstance(added, Tensor) else None
        self.drafter = drafter.to(device, backbone.dtype).requires_grad_(False) if drafter else None
        if isinstance(drafter, BorrowedAdapter):  # only the backbone that it was trained for may go unchecked
            added = drafter.denoiser if drafter.at_home else None
        only_context = added is None or config.drafter_name_or_path == CONTEXT
        self.limits = ModelLimits(
            kind="foreign" if added is None else "adapter" if isinstance(added, Denoiser) else "merged",
            vocab_size=text.vocab_size,
            hidden_size=text.hidden_size,
            context=context_length(text),
            block_size=config.block_size,
            steps=config.steps,
            prefix_window=config.prefix_window,
            trained_block_size=added.shape.max_block_size if isinstance(added, Denoiser) else None,
            draft_length=drafter.length if drafter else LONGEST if only_context else None,
        )
        # Tools such as lm-eval read these from the config.
        config.vocab_size = self.limits.vocab_size
        config.max_position_embeddings = self.limits.context or getattr(text, "max_position_embeddings", None)
        if placement := getattr(backbone, "hf_device_map", None):
            self.hf_device_map = placement  # tells pipelines not to move the model
        self.generation_config = GenerationConfig(
            do_sample=False, max_new_tokens=DEFAULT_NEW_TOKENS, **_special_ids(backbone)
        )
        self.runtime = Runtime(label=source.name if source else None)
        self._tokenizer = self._processor = None
        self.training = False

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, repository: str | os.PathLike[str], *, config: DiffusionLFMConfig | None = None, **kwargs: Any
    ) -> "DiffusionLFMForCausalLM":
        """`base_model=` swaps the backbone, and `drafter=` adds one. `dtype=` and other options go to the backbone."""
        repository, hub = str(repository), take_hub_options(kwargs)
        config = copy.deepcopy(config) or DiffusionLFMConfig.from_pretrained(repository, **hub)
        _check_config(config, f"{repository}'s config.json")
        saved = _saved_settings(repository, hub)
        # The Auto classes move these arguments into the config.
        kwargs.setdefault("dtype", config.dtype)
        kwargs.setdefault("attn_implementation", config._attn_implementation)
        check_attention(kwargs["attn_implementation"])
        kwargs.setdefault("experts_implementation", config._experts_implementation)
        config._attn_implementation = config._experts_implementation = None
        config.shift_logits = bool(kwargs.pop("shift_logits", config.shift_logits))
        config.quantize = kwargs.setdefault("quantize", config.quantize)
        if config.quantize is not None:
            choice("quantize", config.quantize, PRECISIONS)
        swapped = kwargs.get("base_model") is not None or bool(kwargs.get("gguf_file"))
        source = Source.take(kwargs, config, repository, hub)
        drafter, named = None, kwargs.pop("drafter", None) or (None if swapped else config.drafter_name_or_path)
        if named and named != CONTEXT:
            place = Source.at(named, None, hub)
            drafter, named = load_named_drafter(place, source), place.name
        config.drafter_name_or_path = named
        weights, added = _find_weights(repository, hub, config, source, swapped)
        config.base_model_name_or_path, config.base_model_revision = source.name, source.hub.get("revision")
        config.name_or_path = repository
        model = cls(config, source.model(**kwargs), added, weights, source, drafter)
        model.generation_config.update(**_own_settings(saved, keep_ids=not swapped))
        return model

    def save_pretrained(  # type: ignore[override]
        self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any
    ) -> None:
        """Write a complete repository. It records the backbone's id or path, never its weights."""
        if self.denoiser is not None:
            tensors = self.denoiser.state_dict()
        else:
            tensors = self.unused if self.mask_embedding is None else {"mask_embedding": self.mask_embedding}
        if self.source and self.mask_embedding is not None and "base_fingerprint" not in self.metadata:
            self.metadata["base_fingerprint"] = self.source.fingerprint()
        generation = _own_settings(self.generation_config.to_diff_dict(), keep_ids=True)
        if kwargs.get("is_main_process", True):
            save_repository(Path(save_directory), read_code(), self.config, generation, Weights(tensors, self.metadata))
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).name), **kwargs)

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> Any:  # type: ignore[override]
        """Upload what `save_pretrained` writes, in one commit. A model card that the Hub already has stays."""
        return push_repository(self.save_pretrained, self.config.base_model_name_or_path, repo_id, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The backbone's. Where that is quantised, a call with only ids, a mask and labels runs in the engine."""
        given = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
        given = {name: value for name, value in given.items() if value is not None and value is not False}
        plain = len(args) <= 2 and given.keys() - {"attention_mask", "labels", "return_dict"} == {"input_ids"}
        if not (plain and is_quantized(self.backbone)) or kwargs.get("return_dict") is False:
            return self.backbone(*args, **kwargs)
        ids, mask, size = given["input_ids"], given.get("attention_mask"), self.limits.vocab_size
        if mask is not None and mask.shape != ids.shape:
            return self.backbone(*args, **kwargs)
        logits = all_logits(self.engine().backend, check_ids(ids, size), mask)
        loss = self.backbone.loss_function(logits, given["labels"], size) if "labels" in given else None
        return CausalLMOutputWithPast(loss, logits)

    def quantize(self, precision: str) -> "DiffusionLFMForCausalLM":
        """A copy with the backbone's weights as they are now, in "int8" or "int4". It is not kept on disk."""
        check_quantizable(precision, self.backbone.config, self.device.type == "cpu")
        if Backbone(self.backbone).narrowed:
            raise ValueError("The backbone is already quantised, or a GGUF file. Load the original instead.")
        config = copy.deepcopy(self.config)
        backbone = quantized_copy(self.backbone, precision)
        config.quantize, backbone.generation_config = precision, copy.deepcopy(self.backbone.generation_config)
        added, weights = self.denoiser or self.mask_embedding, Weights(self.unused, self.metadata)
        model = type(self)(config, backbone, added, weights, self.source, copy.deepcopy(self.drafter))
        model.generation_config, model.runtime = copy.deepcopy(self.generation_config), Runtime()
        return model

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        """The bytes of weights that decoding holds, the drafter's aside."""
        on_cpu = self.device.type == "cpu"
        return self.engine().backend.weight_bytes() if on_cpu else self.backbone.get_memory_footprint(return_buffers)

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module:
        return self.backbone.get_output_embeddings()

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        """The backbone tied its own when it loaded."""

    @property
    def device(self) -> torch.device:
        return execution_device(self.backbone)

    @property
    def dtype(self) -> torch.dtype:
        return self.backbone.dtype

    def parts(self) -> Parts:
        if isinstance(self.drafter, BorrowedAdapter):
            return Parts(self.backbone, denoiser=self.drafter.denoiser)
        added = self.mask_embedding, self.config.shift_logits, self.denoiser, self.drafter
        return Parts(self.backbone, *added, only_context=self.config.drafter_name_or_path == CONTEXT)

    def generation_defaults(self) -> dict[str, Any]:
        return self.generation_config.to_diff_dict()

    def default_tokenizer(self) -> Any:
        if self.source is None:
            raise ValueError("stop_strings, best_of, json_schema and scaffold work on text. Pass tokenizer=.")
        self._tokenizer = self._tokenizer or self.source.tokenizer()
        return self._tokenizer

    def default_processor(self) -> Any:
        """A vision backbone's, which turns text and images into generate()'s inputs."""
        if self.source is None:
            raise ValueError("This model was not loaded from files, so it has no processor. Use the backbone's own.")
        self._processor = self._processor or self.source.processor()
        return self._processor

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.runtime.reset()  # at once, to free the packed copy
        return super()._apply(*args, **kwargs)


# Pipelines look a model's name up here. It must be the stand-in: transformers would try to save a real class's code.
AutoModelForCausalLM.register(DiffusionLFMConfig, StandIn, exist_ok=True)
AutoModelForImageTextToText.register(DiffusionLFMConfig, StandIn, exist_ok=True)


def _check_config(config: DiffusionLFMConfig, where: str) -> None:
    check_format(config.format_version, where)
    try:
        integer("block_size", config.block_size, 1)
        integer("steps", config.steps, 1)
        choice("shift_logits", config.shift_logits, (True, False))
        if config.prefix_window is not None:
            integer("prefix_window", config.prefix_window, 0)
        for name in ("base_model_name_or_path", "base_model_revision", "drafter_name_or_path"):
            if not isinstance(value := getattr(config, name), str | os.PathLike | None):
                raise TypeError(f"{name} must be a string, not {value!r}.")
    except (TypeError, ValueError) as error:
        raise OSError(f"In {where}, {error} Correct it, or restore the file.") from error


def _saved_settings(repository: str, hub: dict[str, Any]) -> dict[str, Any]:
    file = find_file(repository, "generation_config.json", hub)
    try:
        settings = dict(json.loads(file.read_bytes())) if file else {}
        check_settings(settings)
    except (TypeError, ValueError) as error:
        raise OSError(f"{file} is damaged: {error} Correct it, or delete it to get the defaults.") from error
    return settings


def _find_weights(
    repository: str, hub: dict[str, Any], config: DiffusionLFMConfig, source: Source, swapped: bool
) -> tuple[Weights, Denoiser | Tensor | None]:
    """Read and check diffusion.safetensors before the backbone loads.

    A merged checkpoint's own changes `config`, and so does one from adapters/.
    """
    base_config = source.config()
    brought = source.diffusion_file() if swapped else None
    file = brought or find_file(repository, WEIGHTS_NAME, hub)
    if file is None:
        raise OSError(f"{repository} has no {WEIGHTS_NAME}. Download it again, or make one: diffusion-lfm train")
    weights = read_weights(file)
    if brought:
        config.update({"denoiser": None, **MERGED_DEFAULTS})
    if config.denoiser is not None and config.shift_logits:
        raise ValueError("shift_logits is for merged checkpoints. An adapter's is fixed by its training.")
    # A mask embedding fits the checkpoint that it lies in. Anything else must have the backbone's fingerprint.
    stamp = weights.metadata.get("base_fingerprint")
    if config.denoiser is not None and stamp is None:
        raise OSError(f"{file} has lost its metadata, which names its backbone. Download it again.")
    if not brought and (not source.has_fingerprint(stamp) if stamp else swapped):
        if config.drafter_name_or_path:
            return weights, None
        shelf = ShippedAdapters.of(repository, hub)
        if (shelved := shelf.find("base_fingerprint", source.has_fingerprint)) is None:
            known = " or ".join([str(config.base_model_name_or_path), *shelf.adapters])
            borrow = f". For a fine-tune or a GGUF file of {known}, pass drafter={repository!r}."
            warnings.warn(
                f"{WEIGHTS_NAME} was not trained for the backbone {source.name}, so only the context drafts. "
                "Pass drafter='context' if that is what you want. For more tokens per pass, run: "
                f"diffusion-lfm train --base-model {source.name} --output DIR" + (borrow if config.denoiser else ""),
                stacklevel=3,
            )
            return weights, None
        config.update(shelved[0])
        _check_config(config, f"the config.json beside {shelved[1]}")
        weights = read_weights(shelved[1])
    if config.denoiser is not None:
        return weights, weights.denoiser(config.denoiser, base_config)
    return weights, weights.mask_embedding(base_config.hidden_size)


def _special_ids(backbone: Any) -> dict[str, Any]:
    """All that we take from the backbone's generation config."""
    found, text = {}, backbone.config.get_text_config()
    for name in ("eos_token_id", "pad_token_id"):
        values = (getattr(config, name, None) for config in (backbone.generation_config, backbone.config, text))
        found[name] = next((value for value in values if value is not None), None)
    if found["pad_token_id"] is not None and not 0 <= found["pad_token_id"] < text.vocab_size:
        found["pad_token_id"] = None  # some configs say "no pad" with -1
    return found


def _own_settings(settings: dict[str, Any], keep_ids: bool) -> dict[str, Any]:
    dropped = ("transformers_version", "_from_model_config", *(() if keep_ids else ("eos_token_id", "pad_token_id")))
    return {name: value for name, value in settings.items() if name not in dropped}
