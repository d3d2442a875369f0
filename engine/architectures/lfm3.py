"""Liquid's LFM3: LFM2's design with sliding windows, gated attention, and norms on the outputs of a layer's halves."""

from dataclasses import replace
from typing import Any

from .base import GGUFLayout, GGUFMetadata, register
from .lfm2 import LFM2_TENSORS, Lfm2, hybrid_settings
from .plans import AttentionPlan, LayerPlan

_TENSORS = LFM2_TENSORS | {
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.g_proj": "attn_gate",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
}


@register
class Lfm3(Lfm2):
    model_type = "lfm3"
    gguf = GGUFLayout("lfm3", _TENSORS, scaled_frequencies="full_attention_inv_freq")

    def layer(self, config: Any, index: int) -> LayerPlan:
        plan = super().layer(config, index)
        if not config.use_sandwich_norm:
            return plan
        return replace(plan, norm_after_mixer="post_operator_norm", norm_after_feed_forward="post_ffn_norm")

    def attention(self, config: Any) -> AttentionPlan:
        return AttentionPlan(
            "self_attn",
            query="q_proj",
            key="k_proj",
            value="v_proj",
            output="o_proj",
            query_norm="q_norm",
            key_norm="k_norm",
            gate="g_proj" if config.use_attention_gate else None,
        )

    def fix_config(self, config: Any) -> None:
        """Make transformers honour `partial_rotary_factor`.

        The factor means that only the first pairs of a head rotate, each at the frequency that it has in a whole head.
        transformers calls that "proportional". Published configs say "default", for which it rotates every pair.
        """
        for layer_type, rope in config.rope_parameters.items():
            if not isinstance(rope, dict) or rope.get("partial_rotary_factor") in (None, 1):
                continue
            rope_type = rope.get("rope_type", "default")
            if rope_type not in ("default", "linear", "proportional"):
                raise ValueError(
                    f"LFM3's {layer_type} layers can't have both a partial_rotary_factor and the rope_type "
                    f"{rope_type!r}. Use 'default' or 'linear'."
                )
            if rope_type == "default":
                rope.pop("factor", None)  # "default" ignores it, and "proportional" would not
            rope["rope_type"] = "proportional"

    def fix_decoder(self, decoder: Any) -> None:
        rotary = decoder.rotary_emb
        self.fix_config(rotary.config)
        ropes = rotary.config.rope_parameters
        if all(rope_type == ropes[layer_type]["rope_type"] for layer_type, rope_type in rotary.rope_type.items()):
            return
        # The module itself stays, because accelerate may have put hooks on it.
        corrected = type(rotary)(rotary.config)
        rotary.rope_type = corrected.rope_type
        for name, frequencies in corrected.named_buffers():
            setattr(rotary, name, frequencies.to(rotary.get_buffer(name).device))

    def gguf_settings(self, metadata: GGUFMetadata) -> dict[str, Any]:
        """A file has no partial rotary factor. Its tensor rope_freqs stops the pairs that don't rotate."""
        if metadata.rope["rope_type"] != "default":
            raise metadata.unsupported("a scaled rotary embedding in an LFM3")
        settings = hybrid_settings(metadata)
        for index, slides in enumerate(metadata.flags("attention.sliding_window_pattern")):
            if slides and not metadata.is_convolution[index]:
                settings["layer_types"][index] = "sliding_attention"
        sliding_rope = {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base_swa")}
        return settings | {
            "rope_parameters": {"full_attention": metadata.rope, "sliding_attention": sliding_rope},
            "sliding_window": metadata.count("attention.sliding_window"),
            "use_sandwich_norm": metadata.has_tensor(".post_attention_norm.weight"),
            "use_attention_gate": metadata.has_tensor(".attn_gate.weight"),
            "attention_bias": metadata.has_tensor(".attn_q.bias"),
        }
