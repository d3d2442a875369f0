"""The two backends that go through the backbone's public forward, and so work for any backbone."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..model.architecture import declared
from ..model.backbone import Backbone
from ..model.batch import Batch, ForwardOutput, Layout, Segment
from ..model.cache import KVPool
from .attention import Group
from .base import Backend, PassCosts
from .layers import Probe
from .ops import Ops


class _Lent(transformers.Cache):
    """Shows our cache to transformers, for one pass."""

    def __init__(self, layout: Layout, grid: Group, tails: Tensor) -> None:
        super().__init__(layers=[])
        self.layout, self.grid, self.tails = layout, grid, tails
        self.conv_inputs: list[Tensor] = []

    def write(self, layer: int, keys: Tensor, values: Tensor) -> Tensor:
        """keys, values: [segments, kv_heads, width, head_dim]."""
        entries = self.grid.pack(torch.cat([keys, values], dim=1).transpose(1, 2))
        return self.layout.pool.write(layer, self.layout.kv_slots, entries.to(self.tails.dtype))

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        held = self.grid.read(self.write(layer_idx, keys, values))
        return held[0].to(keys), held[1].to(values)

    def update_conv_state(self, inputs: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        tails = self.tails[len(self.conv_inputs)]  # inputs: [batch, hidden, width]
        self.conv_inputs.append(torch.cat([tails, self.grid.pack(inputs.mT).to(tails)]))
        return torch.cat([tails.unflatten(0, (len(inputs), len(tails) // len(inputs))).mT.to(inputs), inputs], dim=-1)

    # Without a previous state, convolutions take their general branch and never update in place.
    def has_previous_state(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def get_conv_state(self, *args: Any, **kwargs: Any) -> None:
        return None


class _Unlent(_Lent):
    """Remembers nothing for the forward, so that its result owes nothing to our cache. It only looks at the keys."""

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.write(layer_idx, keys, values)
        return keys, values

    def update_conv_state(self, inputs: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        return inputs


class CachedBackend(Backend):
    """Prefix reuse for backbones that have no description: quantised, offloaded, split or unknown ones."""

    name = "cached"
    reads_trees = False  # the public forward's convolutions know only one line of tokens
    lent_class = _Lent

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone, Ops(backbone.device, backbone.dtype))
        parameters = inspect.signature(backbone.decoder.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"

    def forward(self, batch: Batch, probe: Probe | None = None) -> ForwardOutput:
        backbone, layout = self.backbone, batch.layout(self.device)
        grid, tails = Group(layout, 0, len(batch.segments)), batch.tails()
        taps: dict[int, Tensor] = {}
        lent = self.lent_class(layout, grid, tails)
        masks: Any = {shape.kind: grid.mask(shape.window, backbone.dtype) for shape in backbone.attentions.values()}
        # Segments are padded on the right, where a causal convolution never looks, so it needs no mask.
        masks = {"conv": None, **masks} if declared(backbone.config, "layer_types") else next(iter(masks.values()))
        with backbone.turn, self._hooked(layout, grid, probe, taps):
            output = backbone.decoder(
                inputs_embeds=grid.pad(backbone.inputs(layout).to(backbone.dtype)),
                attention_mask=masks,
                position_ids=grid.positions,
                use_cache=False,
                return_dict=True,
                **{self._cache_name: lent},
            )
        states = [*(taps[depth] for depth in backbone.feature_layers), output.last_hidden_state]
        stacked = torch.stack([grid.pack(state).to(self.device, self.ops.dtype) for state in states], dim=1)
        return ForwardOutput(batch, stacked, torch.stack(lent.conv_inputs) if lent.conv_inputs else tails)

    @contextmanager
    def _hooked(self, layout: Layout, grid: Group, probe: Probe | None, taps: dict[int, Tensor]) -> Iterator[None]:
        """For this pass and thread: probe the layers, fill `taps`, and hand them our angles if those can differ."""
        backbone, thread = self.backbone, threading.get_ident()

        def hook(change: Callable[[Tensor], Tensor], module: nn.Module, inputs: Any, output: Any) -> Any:
            if threading.get_ident() != thread:
                return None
            return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

        def look(see: Probe, name: str, value: Tensor) -> Tensor:
            return grid.pad(see(name, grid.pack(value)))

        def turn(module: nn.Module, inputs: Any, *rest: Any) -> Any:
            if threading.get_ident() != thread:
                return None
            named, output = rest
            angles = backbone.rotary.of(layout, named.get("layer_type", inputs[-1]))
            return tuple(grid.pad(ours).to(theirs) for ours, theirs in zip(angles, output, strict=True))

        changes: list[tuple[nn.Module, Callable[[Tensor], Tensor]]] = []
        for i, modules in enumerate(zip(backbone.mixers, backbone.feed_forwards, backbone.layers, strict=True)):
            if probe:
                changes += zip(modules, (partial(look, probe, name) for name in backbone.probe_names(i)), strict=True)
            if i + 1 in backbone.feature_layers:
                changes.append((backbone.layers[i], partial(taps.setdefault, i + 1)))
        with ExitStack() as hooks:
            for module, change in changes:
                hooks.enter_context(module.register_forward_hook(partial(hook, change)))
            if backbone.rotary.limit is not None:
                hooks.enter_context(backbone.rotary.module.register_forward_hook(turn, with_kwargs=True))
            yield


class ReferenceBackend(CachedBackend):
    """Reads the whole sequence again in every pass. Slow, and the standard that the other backends are held to."""

    name = "reference"
    reuses_prefix = False
    lent_class = _Unlent

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        self.chunk, self.costs = 1 << 62, PassCosts.estimate()

    def kv_pool(self) -> KVPool:
        return KVPool(self.backbone.blank_tail(self.ops.dtype)[:0, :0])  # it needs no tails

    def forward(self, batch: Batch, probe: Probe | None = None) -> ForwardOutput:
        passing, segments = self.kv_pool(), []
        for segment in batch.segments:
            cache, tokens = segment.cache, segment.cache.tokens + segment.tokens
            blank = passing.open(tokens, provenance=cache.provenance, expected=len(tokens), embeddings=cache.embeddings)
            segments.append(Segment(blank, tokens, canvas=segment.canvas))
        whole = Batch(segments)
        output = super().forward(whole, probe)
        layout = batch.layout(self.device)
        rows = layout.positions + layout.positions.new_tensor(whole.offsets)[layout.owners]
        kv_slots = whole.layout(self.device).kv_slots[rows]
        for layer, store in passing.stores.items():  # only a drafter reads these
            batch.pool.write(layer, layout.kv_slots, store[:, kv_slots.to(store.device)].transpose(0, 1))
        return ForwardOutput(batch, output.states[rows], output.conv_inputs)
