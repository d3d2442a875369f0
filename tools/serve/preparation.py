"""From a request to the sequences that answer it. All that can be refused is refused here, before the model runs."""

import json
import secrets
from typing import Any

import torch
from torch import Tensor

from ...engine.conventions import check_ids, with_processors
from ...engine.decode.options import Options, resolve
from ...engine.decode.sampling import Sampler
from ...engine.decode.sequence import Sequence
from ...engine.model.batch import upload
from ...engine.model.vision import EncodedPrompts
from ...engine.structure.guides import SchemaGuide
from ...engine.structure.schemas import compile_schema, read_schema
from ..chat import check_text, eos_ids
from ..images import check_sight, with_images
from .choice import Choice
from .errors import ApiError, blaming
from .guide import ReplyGuide, Tools
from .limits import Limits
from .pictures import read_pictures
from .protocols.openai.requests import ChatRequest, CompletionRequest, Function, Request, Tool
from .reader import Reader
from .spelling import THINK, Spelling
from .template import Template

COMPLETION_TOKENS = 16  # the protocol's default for /v1/completions
MAX_SCHEMA_BYTES = 128 << 10  # of a response format, and of all tools together
MAX_LOGPROBS = 250_000  # in one response

_DESCRIBES_ONLY_ITS_PROPERTIES = {"type", "properties", "required", "title", "description", "$defs", "definitions"}


class Adjustment:
    """`logit_bias` and OpenAI's two penalties, which count the answer's tokens alone. A logits processor."""

    def __init__(self, request: Request, prompt_length: int, device: torch.device) -> None:
        self.frequency, self.presence, self.start = request.frequency_penalty, request.presence_penalty, prompt_length
        self.tokens = upload([int(token) for token in request.logit_bias], device)
        self.biases = upload(list(request.logit_bias.values()), device, "float32")

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if self.frequency or self.presence:
            counts = ids[0, self.start :].bincount(minlength=scores.shape[1])
            scores = scores - self.frequency * counts - self.presence * (counts > 0)
        return scores.index_add(1, self.tokens, self.biases[None])


class Preparer:
    """Threads may share it."""

    def __init__(self, model: Any, limits: Limits) -> None:
        self.model, self.limits, self.tokenizer = model, limits, model.default_tokenizer()
        if not eos_ids(model):
            raise ValueError("The backbone has no EOS, so no answer could end. Give its config an eos_token_id.")
        self.vocab_size = model.limits.vocab_size
        self.context = min(limits.max_context, model.limits.context or limits.max_context)
        self.defaults, self.device = model.generation_defaults(), model.device
        self.spelling = Spelling(self.tokenizer, self.vocab_size, tuple(eos_ids(model)))
        self.template = Template(self.tokenizer, self.spelling)
        self.thinks = THINK in str(self.tokenizer.chat_template)

    def chat(self, request: ChatRequest) -> list[Choice]:
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs=true.", "top_logprobs")
        tools, syntax = self._tools(request), self.template.syntax
        with blaming("messages"):
            if request.image_urls:
                check_sight(self.model)
            prompt, pixels = with_images(self.model, self.template.prompt(request), read_pictures(request.image_urls))
        name = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        room = self._room(prompt, "messages", getattr(request, name), name, self.limits.max_new_tokens)
        thinking, opening = self.template.thinking(prompt), self.spelling.markers.get(syntax.opening)
        schema = None if tools and tools.required else self._schema(request)
        with blaming("tools" if tools else "response_format"):
            may_think = self.thinks and thinking is None
            guide = (
                ReplyGuide(self.spelling, schema, tools, room, bool(thinking), may_think) if schema or tools else None
            )
        banned = [opening] if opening is not None and request.tools and not tools else []
        _check_logprobs(request.n * room * (1 + request.top_logprobs) * request.logprobs)
        sequences = self._sequences(request, prompt, room, guide, request.logprobs, banned, pixels=pixels)
        stops = [] if tools and tools.required else request.stop
        reading = stops, thinking or None, syntax.opening if tools else None, bool(guide and guide.bound)
        return [
            Choice(i, sequence, Reader(*reading), self.spelling, request.top_logprobs, starts_text=True)
            for i, sequence in enumerate(sequences)
        ]

    def completion(self, request: CompletionRequest) -> list[Choice]:
        sequences: list[Sequence] = []
        for given in request.prompt:
            with blaming("prompt"):
                prompt = self.tokenizer.encode(check_text(given), verbose=False) if isinstance(given, str) else given
            room = self._room(prompt, "prompt", request.max_tokens, "max_tokens", COMPLETION_TOKENS)
            with blaming("response_format"):
                guide = ReplyGuide(self.spelling, schema, None, room) if (schema := self._schema(request)) else None
            logprobs = request.logprobs is not None
            _check_logprobs(request.answers * room * (1 + (request.logprobs or 0)) * logprobs)
            sequences += self._sequences(request, prompt, room, guide, logprobs, [], first=len(sequences))
        return [
            Choice(i, sequence, Reader(request.stop, bound=bool(sequence.guide)), self.spelling, request.logprobs or 0)
            for i, sequence in enumerate(sequences)
        ]

    def _room(self, prompt: list[int], source: str, asked: int | None, name: str, default: int) -> int:
        """The most tokens that the answer may have. `source` and `name` are the two parameters' names."""
        most = self.limits.max_new_tokens
        if asked and asked > most:
            raise ApiError(f"{name}={asked} is over this server's limit of {most}. Lower it.", name)
        if len(prompt) + (asked or 1) > self.context:
            message = f"{len(prompt)} prompt tokens and {asked or 1} more exceed the context of {self.context} tokens."
            raise ApiError(f"{message} Shorten {source}, or lower {name}.", source, code="context_length_exceeded")
        with blaming(source):
            check_ids([prompt], self.vocab_size)
        return asked or min(default, most, self.context - len(prompt))

    def _sequences(
        self,
        request: Request,
        prompt: list[int],
        room: int,
        guide: ReplyGuide | None,
        logprobs: bool,
        banned: list[int],
        first: int = 0,
        pixels: dict[str, Tensor] | None = None,
    ) -> list[Sequence]:
        """They draw as generate()'s rows do, from number `first` on."""
        o = self._options(request, len(prompt), room, logprobs, banned)
        seed = secrets.randbits(64) if request.seed is None else request.seed
        with blaming("messages"):  # last, as the tower is slow
            seen = self.model.vision().read([prompt], pixels) if pixels else EncodedPrompts([prompt], {})
        draws = (Sampler(o.temperature[0], o.top_k, o.top_p, seed, first + i, o.warpers) for i in range(request.n))
        return [Sequence(seen.tokens[0], o, one, guide and guide.copy(), embeddings=seen.embeddings) for one in draws]

    def _options(self, request: Request, length: int, room: int, logprobs: bool, banned: list[int]) -> Options:
        if outside := [token for token in request.logit_bias if int(token) >= self.vocab_size]:
            raise ApiError(f"logit_bias has the id {outside[0]}, outside 0 to {self.vocab_size - 1}.", "logit_bias")
        samples = request.n > 1 or request.top_p < 1 or request.top_k > 0 or request.min_p > 0
        adjusts = request.logit_bias or request.frequency_penalty or request.presence_penalty
        asked = {  # None leaves an option to the model's generation config
            "method": "speculative",
            "max_new_tokens": room,
            "temperature": 1.0 if request.temperature is None and samples else request.temperature,
            "top_p": max(request.top_p, 1e-9) if "top_p" in request.model_fields_set else None,
            "top_k": max(request.top_k, 0) if "top_k" in request.model_fields_set else None,
            "min_p": request.min_p if "min_p" in request.model_fields_set else None,
            "repetition_penalty": request.repetition_penalty,
            "suppress_tokens": [*banned, *self.defaults.get("suppress_tokens", ())],
            "logits_processor": [Adjustment(request, length, self.device)] if adjusts else None,
            "tokenizer": self.tokenizer,
            "output_logits": logprobs,
            "return_dict_in_generate": True,
        }
        return with_processors(
            resolve(self.defaults, [asked], self.model.limits, [length], length), length, self.device
        )

    def _schema(self, request: Request) -> SchemaGuide | None:
        form = request.response_format
        if form.type == "text":
            return None
        with blaming("response_format"):
            if form.type == "json_schema" and not form.json_schema:
                raise ValueError("Its json_schema is missing.")
            schema = form.json_schema.value if form.type == "json_schema" and form.json_schema else {"type": "object"}
            _check_size(schema)
            return SchemaGuide(read_schema(schema), self.tokenizer, self.spelling.eos, self.vocab_size)

    def _tools(self, request: ChatRequest) -> Tools | None:
        functions, choice = {tool.function.name: tool.function for tool in request.tools}, request.tool_choice
        if len(functions) < len(request.tools):
            raise ApiError("Two tools have the same name. Rename one.", "tools")
        if isinstance(choice, Tool):
            functions = {name: one for name, one in functions.items() if name == choice.function.name}
        if not functions and choice not in ("auto", "none"):
            raise ApiError("tool_choice asks for a function that is not among the tools. Add it.", "tool_choice")
        if not functions or choice == "none":
            return None
        with blaming("tools"):
            _check_size([function.parameters for function in functions.values()])
            schemas = {name: _arguments(function) for name, function in functions.items()}
        several = request.parallel_tool_calls and not isinstance(choice, Tool)
        return Tools(self.template.syntax, schemas, choice != "auto", several)


def _check_logprobs(count: int) -> None:
    if count > MAX_LOGPROBS:
        message = f"logprobs may come to {count:,} values, and the limit is {MAX_LOGPROBS:,}. Lower max_tokens or n."
        raise ApiError(message, "logprobs")


def _check_size(schema: Any) -> None:
    if len(json.dumps(schema, ensure_ascii=False).encode()) > MAX_SCHEMA_BYTES:
        raise ValueError(f"The limit for schemas is {MAX_SCHEMA_BYTES >> 10} KiB. Use smaller ones.")


def _arguments(function: Function) -> dict[str, Any]:
    """A function takes only the arguments that it declares, unless its schema says more than what they are."""
    try:
        schema = read_schema({"type": "object"} | (function.parameters or {"properties": {}}))
        if schema["type"] != "object":
            raise ValueError('Its parameters must have the type "object".')
        declared, required = schema.get("properties"), schema.get("required", [])
        plain = isinstance(declared, dict) and schema.keys() - {"$schema"} <= _DESCRIBES_ONLY_ITS_PROPERTIES
        if plain and isinstance(required, list) and all(key in schema["properties"] for key in required):
            schema["additionalProperties"] = False
        compile_schema(schema)
    except (ValueError, TypeError) as error:
        raise ValueError(f"The function {function.name} can't be used. {error}") from error
    return schema
