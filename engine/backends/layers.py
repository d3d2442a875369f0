"""Layers that run, built from their description by a backend's operations. Backbones and drafters share them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..model.batch import Layout
from ..model.description import Attention, Convolution, Experts, FeedForward, Layer
from ..model.rotary import Rotary
from .experts import mixture
from .ops import Function, Ops

Probe = Callable[[str, Tensor], Tensor]
"""The self-test's view into a pass: it gets a named value [rows, width] and returns the one to go on with."""


class _Attention:
    def __init__(self, attention: Attention, rotary: Rotary, ops: Ops) -> None:
        self.shape, self.attend = attention.shape, ops.attention(attention.shape, rotary, attention.head_norm)
        self.qkv, self.out = ops.projection(attention.qkv), ops.projection(attention.out)
        self.gate = ops.projection(attention.gate) if attention.gate else None

    def __call__(self, x: Tensor, layout: Layout, tails: Tensor | None, conv_inputs: list[Tensor]) -> Tensor:
        mixed = self.attend(self.qkv(x).view(x.shape[0], -1, self.shape.head_dim), layout)
        if self.gate:
            mixed = (mixed.unflatten(1, (self.shape.heads, -1)) * self.gate(x).sigmoid_()[..., None]).flatten(1)
        return self.out(mixed)


class _Convolution:
    def __init__(self, convolution: Convolution, ops: Ops) -> None:
        self.into, self.out = ops.projection(convolution.into), ops.projection(convolution.out)
        self.kernel, self.bias = convolution.kernel.to(ops.dtype).contiguous(), ops.own(convolution.bias)
        self.convolve = ops.convolve

    def __call__(self, x: Tensor, layout: Layout, tails: Tensor | None, conv_inputs: list[Tensor]) -> Tensor:
        assert tails is not None
        mixed, inputs = self.convolve(self.into(x), tails[len(conv_inputs)], layout.windows, self.kernel, self.bias)
        conv_inputs.append(inputs)
        return self.out(mixed)


def _mixer(mixer: Attention | Convolution | None, rotary: Rotary, ops: Ops) -> _Attention | _Convolution:
    assert mixer
    return _Attention(mixer, rotary, ops) if isinstance(mixer, Attention) else _Convolution(mixer, ops)


def _feed_forward(block: FeedForward | Experts, ops: Ops) -> Function:
    if isinstance(block, Experts):
        return mixture(block, ops)
    up, down = ops.projection(block.up), ops.projection(block.down)
    return lambda x: down(up(x))


class Stack:
    """`names` has what a probe calls each layer's values, and `taps` the depths whose states are returned."""

    def __init__(
        self,
        layers: Sequence[Layer],
        rotary: Rotary,
        ops: Ops,
        feature_layers: tuple[int, ...] = (),
        names: list[tuple[str, str, str]] | None = None,
    ) -> None:
        self.feature_layers, self.names = feature_layers, names or []
        self.layers = [
            (
                _mixer(one.mixer, rotary, ops),
                ops.norm(one.after_mixer) if one.after_mixer else None,
                _feed_forward(one.feed_forward, ops),
                ops.norm(one.after_feed_forward) if one.after_feed_forward else None,
            )
            for one in layers
        ]

    def __call__(
        self, x: Tensor, layout: Layout, tails: Tensor | None = None, probe: Probe | None = None
    ) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """Returns the last layer's output [rows, hidden], the taps, and the convolutions' inputs if there are any."""
        taps: list[Tensor] = []
        conv_inputs: list[Tensor] = []
        for depth, (mixer, after_mixer, feed_forward, after_feed_forward) in enumerate(self.layers):
            if depth in self.feature_layers:
                taps.append(x)
            y = mixer(x, layout, tails, conv_inputs)
            y = probe(self.names[depth][0], y) if probe else y
            x = x + (after_mixer(y) if after_mixer else y)
            y = feed_forward(x)
            y = probe(self.names[depth][1], y) if probe else y
            x += after_feed_forward(y) if after_feed_forward else y
            x = probe(self.names[depth][2], x) if probe else x
        return x, taps, torch.stack(conv_inputs) if conv_inputs else None
