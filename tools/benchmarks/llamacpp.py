"""llama.cpp as a contender: the backbone's GGUF file, or one written from it, run through its C interface."""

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
from .models import source_file
from .suites import QUANTISED_TYPES

TYPES = (*FLOATS, *QUANTISED_TYPES)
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

    type: str | None = None  # Without one, it runs the backbone's own GGUF file, or else an F16 one.
    flash_attention: bool = True
    token_by_token: bool = False  # The fidelity suite gives it an answer as decoding does, and not in one batch.

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Settings":
        known = {"type": TYPES, "flash_attention": (True, False), "token_by_token": (True, False)}
        for name, value in options.items():
            if value not in known.get(name, ()):
                raise ValueError(
                    f"llama.cpp takes type={'|'.join(TYPES)}, and true or false for flash_attention and "
                    f"token_by_token, not {name}={value}."
                )
        return cls(**options)


class LlamaCpp:
    """A loaded GGUF file, which answers cases."""

    @classmethod
    def builder(
        cls, model: Any, settings: Settings, cases: list[Case], folder: Path, threads: int
    ) -> Callable[[], "LlamaCpp"]:
        """Return what loads the file, which is written here if need be. That can go to another process."""
        file = source_file(model)
        if file is None:
            file = gguf_file(model.backbone, settings.type or "F16", folder)
        elif settings.type:
            raise ValueError(
                f"llama.cpp runs {file.name} as it is, and not as type={settings.type}. "
                "Use the suite speed, plain or fidelity, or --contender llama.cpp without a type."
            )
        return partial(cls, file, eos_ids(model), longest_text(cases), threads, settings.flash_attention)

    def __init__(self, file: Path, eos: list[int], context_size: int, threads: int, flash_attention: bool) -> None:
        api = self.api = _library()
        settings = api.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context_size
        settings.n_threads = settings.n_threads_batch = threads
        settings.swa_full = False  # As in llama-server, a sliding window's cache is no longer than it must be.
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

    def decoded_logits(self, prompt: list[int], answer: list[int]) -> Tensor:
        """Return what `logits` does, from a pass for each token."""
        self._clear_cache()
        pieces = [prompt, *([token] for token in answer[:-1])]
        return torch.cat([torch.tensor(self._read(piece)) for piece in pieces])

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
