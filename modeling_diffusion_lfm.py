"""The model that the Auto classes load: a backbone, and a drafter that lets it write several tokens a pass.

This file loads and saves it. `generate()` is in generation_utils.py, and docs/design.md follows a token from there.
"""

import copy
import os
from collections.abc import Sequence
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
from .configuration_diffusion_lfm import DiffusionLFMConfig
from .engine.conventions import check_ids
from .engine.decode.options import DEFAULT_NEW_TOKENS
from .engine.hub import settings
from .engine.hub.additions import Additions
from .engine.hub.checkpoint import Weights
from .engine.hub.drafters.base import LoadedDrafter
from .engine.hub.drafters.registry import default_drafter, named_drafter
from .engine.hub.load_options import take_hub_options
from .engine.hub.loading import Source
from .engine.hub.lora import refuse_adapter, refuse_if_peft_is_loading
from .engine.hub.quantizer import check_quantizable, quantized_copy
from .engine.hub.repository import push_repository, save_repository
from .engine.images import read_image
from .engine.model.architecture import check_attention
from .engine.model.backbone import Backbone, execution_device
from .engine.model.denoiser import Denoiser
from .engine.model.quantized import is_quantized
from .engine.model.vision import is_vision_model
from .engine.prompts.images import chat_inputs
from .engine.runtime import Parts, Runtime
from .engine.scoring import all_logits
from .generation_utils import DiffusionGenerationMixin


class DiffusionLFMForCausalLM(DiffusionGenerationMixin, PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """A causal LM or a vision model, called the `backbone`, that decodes by drafting and verifying.

    `trained` was trained for this very backbone: it is an adapter's denoiser, or a merged checkpoint's mask embedding.
    `weights` is the content of diffusion.safetensors, and `source` says where the backbone's files are.
    """

    config_class = DiffusionLFMConfig
    _supports_sdpa = True
    supports_gradient_checkpointing = True  # transformers switches it on in the backbone's layers.
    load_adapter = refuse_adapter  # type: ignore[assignment]
    read_image = staticmethod(read_image)

    def __init__(
        self,
        config: DiffusionLFMConfig,
        backbone: Any,
        trained: Denoiser | Tensor | None = None,
        weights: Weights | None = None,
        source: Source | None = None,
        drafter: LoadedDrafter | None = None,
    ) -> None:
        config.set_backbone_config(backbone.config)
        super().__init__(config)
        # Making a Backbone also checks the model, and corrects its rotary embedding if need be.
        device = Backbone(backbone).device
        self.backbone = backbone
        self.source = source
        self.denoiser = trained.to(device).requires_grad_(False) if isinstance(trained, Denoiser) else None
        self.mask_embedding = nn.Parameter(trained.to(device), False) if isinstance(trained, Tensor) else None
        drafter = drafter or default_drafter(Additions(config, trained))
        self.drafter = drafter.to(device).requires_grad_(False)
        self.metadata = weights.metadata if weights else {}
        self._foreign_tensors = weights.tensors if weights and trained is None else {}  # kept only for saving

        self.reads_images = is_vision_model(backbone.config)
        self.limits = self.parts().limits(config)
        self.runtime = Runtime(label=source.cache_label(config.quantize or backbone.dtype) if source else None)
        self.generation_config = GenerationConfig(
            do_sample=self.limits.has_own_sampler, max_new_tokens=DEFAULT_NEW_TOKENS, **settings.special_ids(backbone)
        )
        if self.limits.has_own_sampler:  # Its schedule ignores this value, which keeps pipelines from adding their own.
            self.generation_config.temperature = 1.0
        self._tokenizer = None
        self._processor = None
        self.training = False

        # Tools such as lm-eval read these two from the config.
        trained_length = getattr(backbone.config.get_text_config(), "max_position_embeddings", None)
        config.max_position_embeddings = self.limits.context or trained_length
        config.vocab_size = self.limits.vocab_size
        if getattr(backbone, "hf_device_map", None):
            self.hf_device_map = backbone.hf_device_map  # this tells pipelines not to move the model

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, repository: str | os.PathLike[str], *, config: DiffusionLFMConfig | None = None, **kwargs: Any
    ) -> "DiffusionLFMForCausalLM":
        """`base_model=` swaps the backbone, `drafter=` chooses the drafter, and other options go to the backbone."""
        repository = str(repository)
        hub = take_hub_options(kwargs)
        config = copy.deepcopy(config) or DiffusionLFMConfig.from_pretrained(repository, **hub)
        settings.check_config(config, f"{repository}'s config.json")
        settings.reconcile_options(config, kwargs)
        check_attention(kwargs["attn_implementation"])
        swapped = kwargs.get("base_model") is not None or bool(kwargs.get("gguf_file"))
        generation_settings = settings.read_generation_settings(repository, hub, swapped)
        source = Source.take(kwargs, config, repository, hub)

        additions = Additions.read(repository, hub, config, source, swapped)
        saved_drafter = None if swapped else config.drafter_name_or_path
        drafter_name = kwargs.pop("drafter", None) or saved_drafter
        if drafter_name:
            drafter, drafter_name = named_drafter(drafter_name, hub, source)
        else:
            drafter = default_drafter(additions)

        config.name_or_path = repository
        config.base_model_name_or_path = source.name
        config.base_model_revision = source.hub.get("revision")
        config.drafter_name_or_path = drafter_name
        model = cls(config, source.model(**kwargs), additions.trained, additions.weights, source, drafter)
        settings.apply_generation_settings(model.generation_config, model._without_fixed_settings(generation_settings))
        return model

    def save_pretrained(  # type: ignore[override]
        self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any
    ) -> None:
        """Write a complete repository. It records the backbone's id or path, and never its weights."""
        tensors = self._foreign_tensors
        if self.denoiser is not None:
            tensors = self.denoiser.state_dict()
        elif self.mask_embedding is not None:
            tensors = {"mask_embedding": self.mask_embedding}
            if self.source and "base_fingerprint" not in self.metadata:
                self.metadata["base_fingerprint"] = self.source.fingerprint()
        generation = self._without_fixed_settings(settings.without_bookkeeping(self.generation_defaults()))
        if kwargs.get("is_main_process", True):
            save_repository(Path(save_directory), read_code(), self.config, generation, Weights(tensors, self.metadata))
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).name), **kwargs)

    def _without_fixed_settings(self, generation: dict[str, Any]) -> dict[str, Any]:
        """A backbone with its own sampler always samples that way. A repository neither changes nor records it."""
        fixed = ("do_sample", "temperature") if self.limits.has_own_sampler else ()
        return {name: value for name, value in generation.items() if name not in fixed}

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> Any:  # type: ignore[override]
        """Upload what `save_pretrained` writes, in one commit. A model card that the Hub already has stays."""
        return push_repository(self.save_pretrained, self.config.base_model_name_or_path, repo_id, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the backbone's own forward. A quantised backbone is slow there, so the engine takes its plain calls."""
        inputs = _plain_inputs(args, kwargs)
        if inputs is None or not is_quantized(self.backbone):
            return self.backbone(*args, **kwargs)
        vocab_size = self.limits.vocab_size
        ids = check_ids(inputs["input_ids"], vocab_size)
        logits = all_logits(self.engine().backend, ids, inputs.get("attention_mask"))
        loss = self.backbone.loss_function(logits, inputs["labels"], vocab_size) if "labels" in inputs else None
        return CausalLMOutputWithPast(loss, logits)

    def quantize(self, precision: str) -> "DiffusionLFMForCausalLM":
        """Return a copy with the backbone's weights as they are now, in "int8" or "int4"."""
        check_quantizable(precision, self.backbone.config, self.device.type == "cpu")
        if Backbone(self.backbone).narrowed:
            raise ValueError("The backbone is already quantised, or a GGUF file. Load the original instead.")
        config = copy.deepcopy(self.config)
        config.quantize = precision
        backbone = quantized_copy(self.backbone, precision)
        backbone.generation_config = copy.deepcopy(self.backbone.generation_config)
        trained = self.denoiser or self.mask_embedding
        weights = Weights(self._foreign_tensors, self.metadata)
        model = type(self)(config, backbone, trained, weights, self.source, copy.deepcopy(self.drafter))
        model.generation_config = copy.deepcopy(self.generation_config)
        model.runtime = Runtime()  # it has no label, so nothing of the copy is kept on disk
        return model

    def chat_inputs(
        self, messages: Sequence[dict[str, Any]], images: Sequence[Any] = (), tokenizer: Any = None
    ) -> dict[str, Tensor]:
        """Return the inputs of `generate()` for one conversation. Text that spells a special token stays text."""
        return chat_inputs(self, tokenizer or self.default_tokenizer(), messages, images)

    # What `generate()` and the runtime ask of the model.

    def parts(self) -> Parts:
        denoiser = self.drafter.trusted_denoiser() or self.denoiser
        return Parts(self.backbone, self.drafter, denoiser, self.mask_embedding, self.config.shift_logits)

    def generation_defaults(self) -> dict[str, Any]:
        return self.generation_config.to_diff_dict()

    def default_tokenizer(self) -> Any:
        if self.source is None:
            raise ValueError("stop_strings, best_of, json_schema and scaffold work on text. Pass tokenizer=.")
        self._tokenizer = self._tokenizer or self.source.tokenizer()
        return self._tokenizer

    def default_processor(self) -> Any:
        """Return a vision backbone's processor, which turns text and images into the inputs of `generate()`."""
        if self.source is None:
            raise ValueError("This model was not loaded from files, so it has no processor. Use the backbone's own.")
        self._processor = self._processor or self.source.processor()
        return self._processor

    # What transformers expects of a model.

    @property
    def device(self) -> torch.device:
        return execution_device(self.backbone)

    @property
    def dtype(self) -> torch.dtype:
        return self.backbone.dtype

    @property
    def lm_head(self) -> nn.Module:
        return self.backbone.get_output_embeddings()

    def __getattr__(self, name: str) -> Any:
        if name == "peft_config":  # peft asks for this before it changes anything.
            refuse_if_peft_is_loading()
        return super().__getattr__(name)

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        """Count the bytes of the backbone's weights, as decoding holds them."""
        if self.device.type == "cpu":
            return self.engine().backend.weight_bytes()
        return self.backbone.get_memory_footprint(return_buffers)

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module:
        return self.backbone.get_output_embeddings()

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, as the backbone tied its weights when it loaded."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.runtime.reset()  # free the packed copy of the weights now, and not at the next call
        return super()._apply(*args, **kwargs)


# Pipelines look a model's name up here. It must be the stand-in: transformers would try to save a real class's code.
AutoModelForCausalLM.register(DiffusionLFMConfig, StandIn, exist_ok=True)
AutoModelForImageTextToText.register(DiffusionLFMConfig, StandIn, exist_ok=True)


def _plain_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Return a forward call's arguments by name, if it has only ids, a padding mask and labels. Otherwise None."""
    if len(args) > 2 or kwargs.get("return_dict") is False:
        return None
    arguments = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
    inputs = {name: value for name, value in arguments.items() if value is not None and value is not False}
    if inputs.keys() - {"attention_mask", "labels", "return_dict"} != {"input_ids"}:
        return None
    if "attention_mask" in inputs and inputs["attention_mask"].shape != inputs["input_ids"].shape:
        return None
    return inputs
