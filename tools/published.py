"""The interface of the published LFM diffusion sampler, over our engine. It works on token ids."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..configuration_diffusion_lfm import DiffusionLFMConfig
from ..engine.backends.public import ReferenceBackend
from ..engine.backends.selftest import SelfTestReport
from ..engine.hub.checkpoint import WEIGHTS_NAME, read_weights
from ..engine.hub.load_options import take_hub_options
from ..engine.hub.loading import Source
from ..engine.model.batch import MASK, Segment
from ..modeling_diffusion_lfm import DiffusionLFMForCausalLM


class DiffusionLFM(nn.Module):
    """A merged checkpoint: a causal LM that was trained to denoise, and its mask embedding."""

    def __init__(self, causal_model: Any, mask_embedding: Tensor) -> None:
        super().__init__()
        config = DiffusionLFMConfig(base_model_name_or_path=causal_model.name_or_path)
        hidden_size = causal_model.config.hidden_size
        if mask_embedding.shape != (hidden_size,):
            raise ValueError(f"mask_embedding must have the shape [{hidden_size}], the backbone's hidden size.")
        self.model = DiffusionLFMForCausalLM(config, causal_model, mask_embedding.detach())
        self._wants_cache = True

    @property
    def causal_model(self) -> Any:
        return self.model.backbone

    @property
    def mask_embedding(self) -> Any:
        return self.model.mask_embedding

    @property
    def use_prefix_cache(self) -> bool:
        """Whether the self-test has switched prefix reuse on. Set it to False to force the reference path."""
        return self._wants_cache and bool(self.model.runtime.report)

    @use_prefix_cache.setter
    def use_prefix_cache(self, wanted: bool) -> None:
        self._wants_cache = bool(wanted)
        if wanted:
            self.model.engine()  # runs the self-test, if it has not run yet

    def self_test(self, tokenizer: Any = None) -> SelfTestReport:
        """Compare prefix reuse with the reference path, and switch it on if they agree."""
        self._wants_cache = True
        return self.model.self_test(tokenizer)

    def generate(
        self,
        prompt_ids: Sequence[int] | Tensor,
        *,
        max_new_tokens: int = 128,
        block_size: int = 256,
        steps: int = 3,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        prefix_window: int | None = 256,
        remask_low_conf: float = 0.0,
    ) -> tuple[list[int], dict[str, Any]]:
        """Return the new ids without the EOS, and the counts of passes and tokens under the published names."""
        if isinstance(prompt_ids, str):
            raise TypeError("prompt_ids must be token ids, not a string. Use tokenizer.encode(text).")
        ids = torch.atleast_2d(torch.as_tensor(prompt_ids))
        if len(ids) > 1:
            raise ValueError("prompt_ids must be one prompt. For batches, use .model.generate.")
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            block_size=block_size,
            steps=steps,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            prefix_window=prefix_window,
            remask_low_conf=remask_low_conf,
            use_cache=self._wants_cache,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[0, ids.shape[1] :].tolist()
        if output.finish_reasons == ["stop"]:
            tokens = tokens[:-1]
        stats = output.stats
        return tokens, {
            "forward_calls": stats["denoising_steps"],
            "tokens": len(tokens),
            "prefix_cache": stats["prefix_reuse"],
        }

    def hidden(
        self, ids: Tensor, masked: Tensor, valid: Any = None, prefix_lengths: Any = None, *, p: Any = None
    ) -> Tensor:
        """Return the final hidden states, of shape [batch, length, hidden].

        The published sampler has two forms: `hidden(ids, masked, p)` with one prefix length `p`, and
        `hidden(ids, masked, valid, prefix_lengths)`. A row's positions before its prefix length attend causally, and
        the rest both ways. Positions that are not `valid` are left out of the pass, and come back as zeros.
        """
        if prefix_lengths is None:
            prefix_lengths = p
        if prefix_lengths is None:  # in the first form, the third argument is the prefix length
            prefix_lengths = valid
            valid = None
        if prefix_lengths is None:
            raise TypeError("hidden() needs the prefix length: hidden(ids, masked, p).")

        backend = ReferenceBackend(self.model.parts().backbone())
        ids = ids.to(backend.device)
        is_valid = torch.ones_like(ids, dtype=torch.bool) if valid is None else valid.to(ids.device, torch.bool)
        lengths = torch.as_tensor(prefix_lengths, device=ids.device).flatten().expand(len(ids))
        is_canvas = torch.arange(ids.shape[1], device=ids.device) >= lengths[:, None]
        masked_ids = ids.masked_fill(masked.to(ids.device, torch.bool), MASK)

        pool = backend.kv_pool()
        segments = []
        for row in range(len(ids)):
            tokens = masked_ids[row, is_valid[row]].tolist()
            if tokens:
                canvas_length = int(is_canvas[row, is_valid[row]].sum())
                segments.append(Segment(pool.open([]), tokens, canvas=canvas_length))
        states = backend.forward(backend.batch(segments)).states[:, -1].to(backend.backbone.dtype)
        return states.new_zeros(*ids.shape, states.shape[-1]).masked_scatter(is_valid[..., None], states)


def from_pretrained(checkpoint: str | os.PathLike[str], **kwargs: Any) -> DiffusionLFM:
    """Load a merged checkpoint. `torch_dtype=`, `device_map=` and the like go to its causal LM."""
    trust_code = kwargs.pop("trust_base_code", kwargs.get("trust_remote_code", False))
    hub = take_hub_options(kwargs)
    source = Source.at(str(checkpoint), hub.get("revision"), hub, trust_code)
    file = source.diffusion_file()
    if file is None:
        raise OSError(f"{checkpoint} has no {WEIGHTS_NAME}, so it is not a merged diffusion checkpoint.")
    weights = read_weights(file)
    if not weights.is_merged:
        raise OSError(
            f"{checkpoint} is an adapter. Load it with AutoModel.from_pretrained(..., trust_remote_code=True)."
        )
    mask_embedding = weights.mask_embedding(source.config().hidden_size)
    return DiffusionLFM(source.model(**kwargs), mask_embedding)
