"""Layers that run, built from their description by a backend's operations. Backbones and drafters share them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.batch import Layout
from ..model.description import Attention, Convolution, Experts, FeedForward, Layer
from ..model.rotary import Rotary
from .experts import mixture
from .ops import Function, Ops

Probe = Callable[[str, Tensor], Tensor]
"""The self-test's view into a pass: it gets a named value [rows, width], and returns the value to go on with."""


class _Attention:
    def __init__(self, attention: Attention, rotary: Rotary, ops: Ops) -> None:
        self.shape = attention.shape
        self.qkv = ops.projection(attention.qkv)
        self.attend = ops.attention(attention.shape, rotary, attention.head_norm)
        self.out = ops.projection(attention.out)
        self.gate = ops.projection(attention.gate) if attention.gate else None

    def __call__(self, x: Tensor, layout: Layout, tails: Tensor | None, conv_inputs: list[Tensor]) -> Tensor:
        mixed = self.attend(self.qkv(x).view(x.shape[0], -1, self.shape.head_dim), layout)
        if self.gate:
            heads = mixed.unflatten(1, (self.shape.heads, -1))
            mixed = (heads * self.gate(x).sigmoid_()[..., None]).flatten(1)
        return self.out(mixed)


class _Convolution:
    def __init__(self, convolution: Convolution, ops: Ops) -> None:
        self.into = ops.projection(convolution.into)
        self.kernel = convolution.kernel.to(ops.dtype).contiguous()
        self.bias = ops.cast(convolution.bias)
        self.convolve = ops.convolve
        self.out = ops.projection(convolution.out)

    def __call__(self, x: Tensor, layout: Layout, tails: Tensor | None, conv_inputs: list[Tensor]) -> Tensor:
        """Each convolution appends its inputs to `conv_inputs`, whose length therefore says which tail is its own."""
        assert tails is not None
        mixed, inputs = self.convolve(self.into(x), tails[len(conv_inputs)], layout.windows, self.kernel, self.bias)
        conv_inputs.append(inputs)
        return self.out(mixed)


class _BuiltLayer(NamedTuple):
    mixer: _Attention | _Convolution
    after_mixer: Function | None
    feed_forward: Function
    after_feed_forward: Function | None


def _build_mixer(mixer: Attention | Convolution | None, rotary: Rotary, ops: Ops) -> _Attention | _Convolution:
    assert mixer
    return _Attention(mixer, rotary, ops) if isinstance(mixer, Attention) else _Convolution(mixer, ops)


def _build_feed_forward(block: FeedForward | Experts, ops: Ops) -> Function:
    if isinstance(block, Experts):
        return mixture(block, ops)
    up = ops.projection(block.up)
    down = ops.projection(block.down)
    return lambda x: down(up(x))


def _build_layer(layer: Layer, rotary: Rotary, ops: Ops) -> _BuiltLayer:
    return _BuiltLayer(
        mixer=_build_mixer(layer.mixer, rotary, ops),
        after_mixer=ops.norm(layer.after_mixer) if layer.after_mixer else None,
        feed_forward=_build_feed_forward(layer.feed_forward, ops),
        after_feed_forward=ops.norm(layer.after_feed_forward) if layer.after_feed_forward else None,
    )


class Stack:
    """Layers that run one after another.

    `feature_layers` are the depths whose hidden states are returned. `probe_names` has, for each layer, what a probe
    calls the outputs of its mixer, of its feed-forward block and of the whole layer.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        rotary: Rotary,
        ops: Ops,
        feature_layers: tuple[int, ...] = (),
        probe_names: Sequence[tuple[str, str, str]] = (),
    ) -> None:
        self.layers = [_build_layer(layer, rotary, ops) for layer in layers]
        self.feature_layers = feature_layers
        self.probe_names = probe_names

    def __call__(
        self,
        x: Tensor,
        layout: Layout,
        tails: Tensor | None = None,
        probe: Probe | None = None,
        modulation: Callable[[int], Tensor] | None = None,
    ) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """Return the output [rows, hidden], the feature layers' states, and the convolutions' inputs if any.

        `modulation` gives, for a depth, each row's scale, shift and gate, as [rows, 3 * hidden].
        """
        features: list[Tensor] = []
        conv_inputs: list[Tensor] = []
        for depth, (mixer, after_mixer, feed_forward, after_feed_forward) in enumerate(self.layers):
            if depth in self.feature_layers:
                features.append(x)
            layer_input = x
            if modulation:
                scale, shift, gate = modulation(depth).chunk(3, dim=1)
                x = x * (1 + scale) + shift
            modulated = x
            update = mixer(x, layout, tails, conv_inputs)
            if probe:
                mixer_name, feed_forward_name, layer_name = self.probe_names[depth]
                update = probe(mixer_name, update)
            x = x + (after_mixer(update) if after_mixer else update)  # a new tensor, as `features` may hold the old
            update = feed_forward(x)
            if probe:
                update = probe(feed_forward_name, update)
            x += after_feed_forward(update) if after_feed_forward else update
            if modulation:
                x = layer_input + (1 + gate) * (x - modulated)
            if probe:
                x = probe(layer_name, x)
        return x, features, torch.stack(conv_inputs) if conv_inputs else None
