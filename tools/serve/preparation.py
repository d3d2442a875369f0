"""From a request to the choices that answer it. All that can be refused is refused here, before the model runs."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from ...engine.conventions import check_ids, request_options
from ...engine.decode.budget import MemoryBudget
from ...engine.decode.options import Options
from ...engine.decode.sequence import Sequence
from ...engine.model.vision import EncodedPrompts
from ...engine.structure.guides import SchemaGuide
from ...engine.structure.schemas import read_schema
from ..chat import eos_ids
from .choice import Choice
from .errors import ApiError, blaming
from .guide import ReplyGuide
from .limits import Limits
from .memory import Reservation, bytes_to_answer
from .prompts import Prompt, chat_prompt, raw_prompt
from .reader import Reader
from .request import Conversation, Request
from .spelling import Spelling
from .template import Template
from .toolset import Toolset, check_schema_size, schema_size, select_tools

MAX_LOGPROBS = 250_000
"""The limit for one response's log-probabilities, with the alternatives'."""


@dataclass(frozen=True)
class _Rules:
    """What holds for every answer of a request."""

    schema: dict[str, Any] | None
    stops: list[str]
    tools: Toolset | None = None
    thinking: bool | None = False  # See `Reader`.
    banned_tokens: list[int] = field(default_factory=list)

    @property
    def schema_bytes(self) -> int:
        format_bytes = 0 if self.schema is None else schema_size(self.schema)
        tool_bytes = schema_size(self.tools.schemas) if self.tools else 0
        return format_bytes + tool_bytes


class Preparer:
    """Threads may share it. `kv_budget` is the scheduler's, which knows how long a sequence can ever be."""

    def __init__(self, model: Any, limits: Limits, kv_budget: MemoryBudget) -> None:
        if not eos_ids(model):
            raise ValueError("The backbone has no EOS, so no answer could end. Give its config an eos_token_id.")
        self.model = model
        self.limits = limits
        self.kv_budget = kv_budget
        self.tokenizer = model.default_tokenizer()
        self.vocab_size = model.limits.vocab_size
        self.context = min(limits.max_context, model.limits.context or limits.max_context)
        self.suppressed_tokens = model.generation_defaults().get("suppress_tokens", ())
        self.spelling = Spelling(self.tokenizer, self.vocab_size, tuple(eos_ids(model)))
        self.template = Template(self.tokenizer, self.spelling)

    def prepare(self, request: Request, scope: bytes, reservation: Reservation) -> list[Choice]:
        """Make `n` choices for each prompt. The reservation then covers all that they may take."""
        prompts, rules = self._read_prompts(request, reservation)
        options_by_prompt = [self._fitting_options(request, prompt, rules) for prompt in prompts]
        needed = self._bytes_needed(request, prompts, options_by_prompt, rules)
        reservation.resize(max(needed, reservation.size))

        choices: list[Choice] = []
        for prompt, options in zip(prompts, options_by_prompt, strict=True):
            guide = self._guide(rules, options.max_new_tokens)
            encoded = self._encode_images(prompt, scope)  # This comes last, as the vision encoder is slow.
            needed += sum(embedding.nbytes for embedding in encoded.embeddings.values())
            seed = secrets.randbits(64) if request.seed is None else request.seed
            for _ in range(request.n):
                sequence = Sequence(
                    encoded.tokens[0],
                    options,
                    options.sampler(seed, stream=len(choices)),  # It draws as this row of generate() would.
                    guide.copy() if guide else None,
                    embeddings=encoded.embeddings,
                    scope=scope,
                    message_ends=prompt.message_ends,
                )
                choices.append(self._choice(len(choices), sequence, request, rules))
        reservation.resize(needed)
        return choices

    def _read_prompts(self, request: Request, reservation: Reservation) -> tuple[list[Prompt], _Rules]:
        with blaming("response_format"):
            check_schema_size(request.schema)
        if not isinstance(request.prompt, Conversation):
            prompts = [raw_prompt(self.tokenizer, prompt) for prompt in request.prompt]
            return prompts, _Rules(request.schema, request.stops)
        tools = select_tools(request.prompt, self.template.syntax)
        prompt = chat_prompt(self.model, self.template, request.prompt, reservation)
        must_call = bool(tools and tools.required)
        # With tool_choice="none" the prompt still lists the tools, so the model must be kept from opening a call.
        must_not_call = request.prompt.functions and not tools
        opening = self.spelling.markers.get(self.template.syntax.opening)
        rules = _Rules(
            schema=None if must_call else request.schema,
            stops=[] if must_call else request.stops,
            tools=tools,
            thinking=self.template.thinking(prompt.ids),
            banned_tokens=[opening] if must_not_call and opening is not None else [],
        )
        return [prompt], rules

    def _fitting_options(self, request: Request, prompt: Prompt, rules: _Rules) -> Options:
        """The options for a prompt, with a length that fits the limits, the context and the KV cache."""
        limit = self.limits.max_new_tokens
        if request.max_tokens and request.max_tokens > limit:
            name = request.max_tokens_name
            raise ApiError(f"{name}={request.max_tokens} is over this server's limit of {limit}. Lower it.", name)
        _check_fit(request, prompt, self.context, f"the context of {self.context} tokens")
        with blaming(prompt.param):
            check_ids([prompt.ids], self.vocab_size)
        length = len(prompt.ids)
        room = request.max_tokens or min(request.default_max_tokens or limit, limit, self.context - length)
        options = self._options(request, length, room, rules)

        capacity = self.kv_budget.most_tokens(options)
        if not capacity:
            raise ApiError(
                "This server's --kv-cache-mib has no room for one round of this request. Leave out logprobs and "
                "sampling, or start the server with more.",
                code="request_too_large",
            )
        _check_fit(request, prompt, capacity, f"the {capacity} tokens that this server's --kv-cache-mib holds")
        return options if length + room <= capacity else self._options(request, length, capacity - length, rules)

    def _options(self, request: Request, prompt_length: int, room: int, rules: _Rules) -> Options:
        sampling = request.sampling
        for token in sampling.logit_bias or ():
            if token >= self.vocab_size:
                raise ApiError(f"logit_bias has the id {token}, outside 0 to {self.vocab_size - 1}.", "logit_bias")
        temperature = sampling.temperature
        if temperature is None and (request.n > 1 or sampling.has_cutoff):  # Greedy decoding would ignore them.
            temperature = 1.0
        return request_options(
            self.model,
            prompt_length,
            **vars(sampling) | {"temperature": temperature},
            method="speculative",
            max_new_tokens=room,
            suppress_tokens=[*rules.banned_tokens, *self.suppressed_tokens],
            tokenizer=self.tokenizer,
            output_logits=request.logprobs is not None,
            return_dict_in_generate=True,
        )

    def _bytes_needed(self, request: Request, prompts: list[Prompt], options: list[Options], rules: _Rules) -> int:
        """The memory for all answers. Too many log-probabilities are refused, however much memory there is."""
        logprobs_per_token = 0 if request.logprobs is None else 1 + request.logprobs
        rooms = [prompt_options.max_new_tokens for prompt_options in options]
        logprobs = request.n * sum(rooms) * logprobs_per_token
        if logprobs > MAX_LOGPROBS:
            message = f"logprobs may come to {logprobs:,} values, and the limit is {MAX_LOGPROBS:,}."
            raise ApiError(f"{message} Lower max_tokens or n.", "logprobs")
        schema_bytes = rules.schema_bytes
        return request.n * sum(
            bytes_to_answer(len(prompt.ids), room, room * logprobs_per_token, schema_bytes)
            for prompt, room in zip(prompts, rooms, strict=True)
        )

    def _guide(self, rules: _Rules, room: int) -> ReplyGuide | None:
        if rules.schema is None and not rules.tools:
            return None
        json = None
        if rules.schema is not None:
            with blaming("response_format"):
                json = SchemaGuide(read_schema(rules.schema), self.tokenizer, self.spelling.eos, self.vocab_size)
        may_think = self.template.mentions_thinking and rules.thinking is None
        with blaming("tools" if rules.tools else "response_format"):
            return ReplyGuide(self.spelling, json, rules.tools, room, bool(rules.thinking), may_think)

    def _encode_images(self, prompt: Prompt, scope: bytes) -> EncodedPrompts:
        if not prompt.pixels:
            return EncodedPrompts([prompt.ids], {})
        with blaming(prompt.param):
            return self.model.vision().read([prompt.ids], prompt.pixels, scope)

    def _choice(self, index: int, sequence: Sequence, request: Request, rules: _Rules) -> Choice:
        is_chat = isinstance(request.prompt, Conversation)
        reader = Reader(
            rules.stops,
            # A chat's answer may open its reasoning even after a prompt that has closed one.
            thinking=(rules.thinking or None) if is_chat else False,
            opening=rules.tools.syntax.opening if rules.tools else None,
            bound=isinstance(sequence.guide, ReplyGuide) and sequence.guide.bound,
        )
        return Choice(index, sequence, reader, self.spelling, request.logprobs or 0, starts_text=is_chat)


def _check_fit(request: Request, prompt: Prompt, capacity: int, description: str) -> None:
    """Refuse a prompt that has no room for the tokens that were asked for, or for a single one."""
    new_tokens = request.max_tokens or 1
    if len(prompt.ids) + new_tokens > capacity:
        raise ApiError(
            f"{len(prompt.ids)} prompt tokens and {new_tokens} more exceed {description}. "
            f"Shorten {prompt.param}, or lower {request.max_tokens_name}.",
            prompt.param,
            code="context_length_exceeded",
        )
