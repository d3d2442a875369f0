"""llama.cpp as a contender: the backbone's weights as a GGUF file, run through its C interface."""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...engine.extras import require
from ...engine.files import replacing
from ..chat import eos_ids
from .contenders import Case, Result, longest_text
from .gguf_writer import FLOATS, write_gguf

TYPES = (*FLOATS, "Q8_0", "Q4_K_M", "Q4_0")
_GGML_LOG_LEVEL_ERROR = 4


@cache  # The callback must outlive the call that installs it.
def _error_printer(api: Any) -> Any:
    def show(level: int, text: bytes, _: Any) -> None:
        if level == _GGML_LOG_LEVEL_ERROR:
            sys.stderr.write(text.decode(errors="replace"))

    return api.llama_log_callback(show)


def _library() -> Any:
    api = require("llama_cpp", "bench")
    api.llama_log_set(_error_printer(api), None)
    api.llama_backend_init()
    return api


def gguf_file(backbone: Any, kind: str, folder: Path) -> Path:
    """Return the backbone's file of this type, which is written once. llama.cpp's own quantiser rounds the F16 file."""
    api = _library()
    file = folder / f"{kind}.gguf"
    if file.exists():
        return file
    if kind in FLOATS:
        write_gguf(backbone, kind, file)
        return file
    source = gguf_file(backbone, "F16", folder)
    settings = api.llama_model_quantize_default_params()
    settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    with replacing(file, private=True) as unfinished:
        if api.llama_model_quantize(os.fsencode(source), os.fsencode(unfinished), settings):
            raise RuntimeError(f"llama.cpp could not quantise to {kind}. If {folder} is full, set TMPDIR.")
    return file


@dataclass(frozen=True)
class Settings:
    """What a contender's options may say. All else is llama.cpp's default."""

    type: str = "F16"
    flash_attention: bool = True

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Settings":
        known = {"type": TYPES, "flash_attention": (True, False)}
        for name, value in options.items():
            if value not in known.get(name, ()):
                raise ValueError(
                    f"llama.cpp takes type={'|'.join(TYPES)} and flash_attention=true|false, not {name}={value}."
                )
        return cls(**options)


class LlamaCpp:
    """A loaded GGUF file, which answers cases."""

    @classmethod
    def builder(
        cls, model: Any, settings: Settings, cases: list[Case], folder: Path, threads: int
    ) -> Callable[[], "LlamaCpp"]:
        """Write the file, and return what loads it. That does not hold `model`, and can go to another process."""
        file = gguf_file(model.backbone, settings.type, folder)
        return partial(cls, file, eos_ids(model), longest_text(cases), threads, settings.flash_attention)

    def __init__(self, file: Path, eos: list[int], context_size: int, threads: int, flash_attention: bool) -> None:
        api = self.api = _library()
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context_size
        settings.n_threads = settings.n_threads_batch = threads
        if not flash_attention:
            settings.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        model = api.llama_model_load_from_file(os.fsencode(file), api.llama_model_default_params())
        self.context = model and api.llama_init_from_model(model, settings)
        if not self.context:
            raise RuntimeError(f"llama.cpp could not load {file}.")
        weakref.finalize(self, _free, api, self.context, model)
        self.eos = eos
        self.weight_bytes = api.llama_model_size(model)
        self.vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def _clear_cache(self) -> None:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)

    def _read(self, ids: list[int], scored: int = 1) -> np.ndarray:
        """Read further tokens, and return the logits after the last `scored`. The next call overwrites it."""
        tokens = (self.api.llama_token * len(ids))(*ids)
        needs_logits = [False] * (len(ids) - scored) + [True] * scored
        batch = self.api.llama_batch_get_one(tokens, len(ids))
        batch.logits = (ctypes.c_int8 * len(ids))(*needs_logits)
        status = self.api.llama_decode(self.context, batch)
        if status != 0:
            raise RuntimeError(f"llama_decode failed with status {status}.")
        return np.ctypeslib.as_array(self.api.llama_get_logits(self.context), (scored, self.vocab_size))

    def logits(self, prompt: list[int], answer: list[int]) -> Tensor:
        """Return the logits [len(answer), vocabulary] that predict each token of the answer."""
        self._clear_cache()
        return torch.tensor(self._read(prompt + answer[:-1], len(answer)))

    def _sampler(self, sampling: dict[str, Any]) -> Any:
        """Return llama.cpp's own sampler with our order of steps, or None for greedy decoding."""
        if not sampling:
            return None
        api = self.api
        chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_temp(sampling["temperature"]))
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_top_p(sampling["top_p"], 1))
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_dist(sampling["seed"]))
        return chain

    def __call__(self, case: Case) -> Result:
        if len(case.prompts) > 1 or case.schema is not None:
            raise ValueError("The llama.cpp contender takes one prompt at a time, and no schema.")
        self._clear_cache()
        sampler = self._sampler(case.sampling)
        answer: list[int] = []
        result = Result([answer], weight_bytes=self.weight_bytes)
        unread = case.prompts[0]
        while len(answer) < case.max_new_tokens:
            logits = self._read(unread)
            token = self.api.llama_sampler_sample(sampler, self.context, -1) if sampler else int(logits.argmax())
            answer.append(token)
            result.saw_token()
            if token in self.eos:
                break
            unread = [token]
        result.end()
        result.passes = len(answer)
        if sampler:
            self.api.llama_sampler_free(sampler)
        return result


def _free(api: Any, context: Any, model: Any) -> None:
    api.llama_free(context)
    api.llama_model_free(model)
