"""The two backends that go through the backbone's public forward, and so work for any backbone."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from ..model.architecture import declared
from ..model.backbone import Backbone
from ..model.batch import Batch, ForwardOutput, Layout, Segment, upload
from ..model.cache import KVPool
from ..model.conditioning import feedback_by_row, sigma_by_row
from .attention import Group, Reach
from .base import Backend, PassCosts
from .beliefs import Beliefs
from .layers import Probe
from .ops import Function, Ops


class _LentCache(transformers.Cache):
    """Shows our KV pool and convolution tails to transformers, for one pass."""

    def __init__(self, layout: Layout, grid: Group, tails: Tensor) -> None:
        super().__init__(layers=[])
        self.layout = layout
        self.grid = grid
        self.tails = tails
        self.conv_inputs: list[Tensor] = []

    def write(self, layer: int, keys: Tensor, values: Tensor) -> Tensor:
        """Store keys and values, each [segments, kv_heads, width, head_dim]. Returns the layer's store."""
        entries = self.grid.pack(torch.cat([keys, values], dim=1).transpose(1, 2))
        return self.layout.pool.write(layer, self.layout.kv_slots, entries.to(self.tails.dtype))

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        all_keys, all_values = self.grid.read(self.write(layer_idx, keys, values))
        return all_keys.to(keys), all_values.to(values)

    def update_conv_state(self, inputs: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        """Keep a convolution's inputs [segments, hidden, width], and return them behind each segment's tail."""
        tails = self.tails[len(self.conv_inputs)]
        self.conv_inputs.append(torch.cat([tails, self.grid.pack(inputs.mT).to(tails)]))
        tail_of_each = tails.unflatten(0, (len(inputs), len(tails) // len(inputs)))
        return torch.cat([tail_of_each.mT.to(inputs), inputs], dim=-1)

    # Without a previous state, convolutions take their general branch and never update in place.
    def has_previous_state(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def get_conv_state(self, *args: Any, **kwargs: Any) -> None:
        return None


class _WriteOnlyCache(_LentCache):
    """Copies the keys and values, and gives the forward nothing back, so that its result owes nothing to our cache."""

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.write(layer_idx, keys, values)
        return keys, values

    def update_conv_state(self, inputs: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        return inputs


def _output_hook(change: Function) -> Callable[..., Any]:
    """Make a forward hook that applies `change` to a module's main output, in the calling thread's passes only."""
    thread = threading.get_ident()

    def hook(module: nn.Module, inputs: Any, output: Any) -> Any:
        if threading.get_ident() != thread:
            return None
        if isinstance(output, tuple):
            return change(output[0]), *output[1:]
        return change(output)

    return hook


def _angles_hook(backbone: Backbone, layout: Layout, grid: Group) -> Callable[..., Any]:
    """Make a forward hook that replaces the rotary module's angles by ours, in the calling thread's passes only."""
    thread = threading.get_ident()

    def hook(module: nn.Module, inputs: Any, *kwargs_and_output: Any) -> Any:
        if threading.get_ident() != thread:  # checked first, as a call that races with registering has no kwargs
            return None
        kwargs, output = kwargs_and_output
        angles = backbone.rotary.of(layout, kwargs.get("layer_type", inputs[-1]))
        return tuple(grid.pad(ours).to(theirs) for ours, theirs in zip(angles, output, strict=True))

    return hook


class CachedBackend(Backend):
    """Prefix reuse for backbones that have no description: quantised, offloaded, split or unknown ones."""

    name = "cached"
    reads_trees = False  # the public forward's convolutions know only one line of tokens
    cache_class = _LentCache

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone, Ops(backbone.device, backbone.dtype))
        parameters = inspect.signature(backbone.decoder.forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"
        self.beliefs = Beliefs(backbone) if backbone.uniform_diffusion else None

    def forward(self, batch: Batch, probe: Probe | None = None) -> ForwardOutput:
        backbone = self.backbone
        layout = batch.layout(self.device)
        grid = Group(layout, 0, len(batch.segments))
        tails = batch.tails()
        cache = self.cache_class(layout, grid, tails)
        inputs = backbone.inputs(layout).to(backbone.dtype)
        arguments: dict[str, Any] = {self._cache_argument: cache}
        if backbone.uniform_diffusion:
            inputs = inputs + feedback_by_row(batch, inputs)
            arguments["sigma"] = grid.pad(upload(sigma_by_row(batch), self.device, np.float32))
        embeddings = grid.pad(inputs)
        features = {0: embeddings}
        with backbone.turn, self._hooks(layout, grid, probe, features):
            output = backbone.decoder(
                inputs_embeds=embeddings,
                attention_mask=self._masks(grid),
                position_ids=grid.positions,
                use_cache=False,
                return_dict=True,
                **arguments,
            )
        padded_states = [*(features[depth] for depth in backbone.feature_layers), output.last_hidden_state]
        states = torch.stack([grid.pack(state).to(self.device, self.ops.dtype) for state in padded_states], dim=1)
        return ForwardOutput(batch, states, torch.stack(cache.conv_inputs) if cache.conv_inputs else tails)

    def _masks(self, grid: Group) -> Any:
        """Return the attention mask, or one for each kind of layer if the backbone tells kinds apart."""
        backbone = self.backbone
        masks = {shape.kind: grid.mask(Reach(shape.window), backbone.dtype) for shape in backbone.attentions.values()}
        if not declared(backbone.config, "layer_types"):
            return next(iter(masks.values()))
        # Segments are padded on the right, where a causal convolution never looks, so it needs no mask.
        return {"conv": None, **masks}

    @contextmanager
    def _hooks(self, layout: Layout, grid: Group, probe: Probe | None, features: dict[int, Tensor]) -> Iterator[None]:
        """For one pass, probe the layers, fill `features` by depth, and supply our angles if those can vary."""
        backbone = self.backbone

        def probe_padded(name: str, value: Tensor) -> Tensor:
            assert probe
            return grid.pad(probe(name, grid.pack(value)))

        changes: list[tuple[nn.Module, Function]] = []
        for index, layer in enumerate(backbone.layers):
            if probe:
                modules = backbone.mixers[index], backbone.feed_forwards[index], layer
                for module, name in zip(modules, backbone.probe_names(index), strict=True):
                    changes.append((module, partial(probe_padded, name)))
            if index + 1 in backbone.feature_layers:
                changes.append((layer, partial(features.setdefault, index + 1)))
        with ExitStack() as hooks:
            for module, change in changes:
                hooks.enter_context(module.register_forward_hook(_output_hook(change)))
            if backbone.rotary.limit is not None:
                hook = _angles_hook(backbone, layout, grid)
                hooks.enter_context(backbone.rotary.module.register_forward_hook(hook, with_kwargs=True))
            yield


class ReferenceBackend(CachedBackend):
    """Reads the whole sequence again in every pass. It is slow, and the standard that other backends are held to."""

    name = "reference"
    reuses_prefix = False
    cache_class = _WriteOnlyCache

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        self.chunk = sys.maxsize // 2  # a prompt is never cut into chunks
        self.costs = PassCosts.estimate()

    def kv_pool(self) -> KVPool:
        no_tail = self.backbone.blank_tail(self.ops.dtype)[:0, :0]
        return KVPool(no_tail)

    def forward(self, batch: Batch, probe: Probe | None = None) -> ForwardOutput:
        whole = self._from_the_start(batch)
        output = super().forward(whole, probe)
        layout = batch.layout(self.device)
        rows = layout.positions + layout.positions.new_tensor(whole.offsets)[layout.owners]  # of `batch`, in `whole`
        # This backend never reads the batch's own pool, but a drafter does.
        kv_slots = whole.layout(self.device).kv_slots[rows]
        for layer, store in whole.pool.stores.items():
            batch.pool.write(layer, layout.kv_slots, store[:, kv_slots.to(store.device)].transpose(0, 1))
        return ForwardOutput(batch, output.states[rows], output.conv_inputs)

    def _from_the_start(self, batch: Batch) -> Batch:
        """Return a batch in a new pool, whose segments start with all that the caches of `batch` hold."""
        pool = self.kv_pool()
        segments = []
        for segment in batch.segments:
            cache = segment.cache
            tokens = cache.tokens + segment.tokens
            empty = pool.open(tokens, provenance=cache.provenance, expected=len(tokens), embeddings=cache.embeddings)
            segments.append(Segment(empty, tokens, canvas=segment.canvas, noise=segment.noise))
        return Batch(segments)
