"""Mistral: Llama's layers, with a sliding window if the config has one."""

from .base import register
from .llama import Llama


@register
class Mistral(Llama):
    model_type = "mistral"
    gguf = None  # llama.cpp's converter writes it as a Llama
