"""A quantised GGUF file of random weights in a real shape, which `bench -m` can then time as often as one likes.

Quantising billions of weights would take minutes, and a copy in 16 bits. So llama.cpp quantises a miniature of the
shape, which has the same layers but narrow matrices. That decides each tensor's type, as it would at full size, and
each full tensor is filled with blocks that are drawn from its miniature.
"""

import tempfile
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM

from ...engine.hub.gguf_file import StoredTensor, read_header
from .gguf_writer import FileTensor, named_tensors, write_tensors
from .llamacpp import gguf_file
from .models import backbone_config, random_model
from .shapes import Shape

_WIDTHS = ("hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size")
_LARGEST_BLOCK = 256
"""llama.cpp chooses another type for a matrix whose width is no multiple of this."""


def write_shape(shape: Shape, kind: str, file: Path) -> None:
    """Write the file, in one of llama.cpp's quantised types. It is the same every time."""
    with init_empty_weights(include_buffers=False):
        skeleton = AutoModelForCausalLM.from_config(backbone_config(shape))
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        miniature = random_model(_miniature(shape), torch.bfloat16, torch.device("cpu"), Path(scratch))
        samples = read_header(gguf_file(miniature.backbone, kind, Path(scratch))).tensors
        tensors = []
        for name, values in named_tensors(skeleton):
            full_shape = tuple(values.shape)
            make_bytes = partial(_enlarged, samples[name], full_shape, generator)
            tensors.append(FileTensor(name, full_shape, samples[name].type, make_bytes))
        write_tensors(skeleton, tensors, file)


def _miniature(shape: Shape) -> Shape:
    widths = {name: shape.backbone[name] for name in _WIDTHS if name in shape.backbone}
    narrowed = {name: _LARGEST_BLOCK for name, width in widths.items() if width % _LARGEST_BLOCK == 0}
    return Shape(shape.backbone | narrowed)


def _enlarged(sample: StoredTensor, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    content = np.fromfile(sample.path, np.uint8, count=sample.size, offset=sample.start)
    if shape == sample.shape:  # The order of its values may matter, as that of the rotary factors does.
        return content
    blocks = content.reshape(-1, sample.type.block_bytes)
    drawn = generator.integers(len(blocks), size=prod(shape) // sample.type.block_size)
    return blocks.take(drawn, axis=0)
