"""From a request to the choices that answer it. All that can be refused is refused here, before the model runs."""

import secrets
from typing import Any

from ...engine.backends.base import Backend
from ...engine.conventions import check_ids, request_options
from ...engine.decode.budget import MemoryBudget
from ...engine.decode.options import Options
from ...engine.decode.sequence import Sequence
from ...engine.model.vision import EncodedPrompts
from ...engine.structure.scopes import schema_scope
from ..chat import eos_ids
from ..sampling_defaults import has_cutoff, with_default_sampling
from .choice import Choice, spelt_out
from .echo import Scorer, scoring_sequence, token_offsets
from .errors import ApiError, blaming, context_overflow
from .events import Delta, Logprob
from .limits import Limits
from .memory import Reservation, bytes_to_answer
from .prepared import Prepared
from .prompts import Prompt, chat_prompt, raw_prompt
from .request import Conversation, Request
from .rules import Rules, chat_rules
from .spelling import Spelling
from .template import Template
from .toolset import check_schema_size

MAX_LOGPROBS = 250_000
"""The limit for one response's log-probabilities, with the alternatives'."""


class Preparer:
    """Threads may share it. `kv_budget` is the scheduler's, which knows how long a sequence can ever be."""

    def __init__(self, model: Any, limits: Limits, backend: Backend, kv_budget: MemoryBudget) -> None:
        if not eos_ids(model):
            raise ValueError("The backbone has no EOS, so no answer could end. Give its config an eos_token_id.")
        self.model = model
        self.limits = limits
        self.backend = backend
        self.kv_budget = kv_budget
        self.tokenizer = model.default_tokenizer()
        self.vocab_size = model.limits.vocab_size
        self.context = min(limits.max_context, model.limits.context or limits.max_context)
        self.suppressed_tokens = model.generation_defaults().get("suppress_tokens", ())
        self.spelling = Spelling(self.tokenizer, self.vocab_size, tuple(eos_ids(model)))
        self.template = Template(self.tokenizer, self.spelling)

    def prepare(self, request: Request, scope: bytes, reservation: Reservation) -> Prepared:
        """Make `n` choices for each prompt. The reservation then covers all that they may take."""
        with schema_scope(scope):
            return self._prepare(request, scope, reservation)

    def _prepare(self, request: Request, scope: bytes, reservation: Reservation) -> Prepared:
        prompts, rules = self._read_prompts(request, reservation)
        prepared = Prepared(request.n, request.stream, [len(prompt.ids) for prompt in prompts])
        if request.max_tokens == 0 and not request.echo:  # The prompts are only counted, however long they are.
            return prepared
        self._check_grammar(rules)
        options_by_prompt = [self._fitting_options(request, prompt, rules) for prompt in prompts]
        needed = self._bytes_needed(request, prompts, options_by_prompt, rules)
        reservation.resize(max(needed, reservation.size))
        if request.echo:
            self._add_echoes(prepared, request, prompts, scope)
        if request.max_tokens != 0:
            prepared.choices = self._choices(request, prompts, options_by_prompt, rules, scope)
        first_answers = [choice.sequence for choice in prepared.choices[:: request.n]]
        needed += sum(embedding.nbytes for sequence in first_answers for embedding in sequence.embeddings.values())
        reservation.resize(needed)
        return prepared

    def _check_grammar(self, rules: Rules) -> None:
        if self.model.limits.has_own_sampler and (rules.tools or rules.schema is not None):
            param = "tools" if rules.tools else "response_format"
            reason = "This model denoises a whole block at once, so no grammar can constrain it."
            raise ApiError(f"{param}: {reason} Leave it out.", param)

    def _add_echoes(self, prepared: Prepared, request: Request, prompts: list[Prompt], scope: bytes) -> None:
        for index, prompt in enumerate(prompts):
            ids = prompt.ids
            text = prompt.text or b"".join(spelt_out(token, self.spelling) for token in ids).decode(errors="replace")
            echo = Delta(index, content=text)
            prepared.echoes.append(echo)
            if request.logprobs is None:
                continue
            echo.logprobs.append(Logprob(spelt_out(ids[0], self.spelling), None))
            if len(ids) > 1:
                offsets = token_offsets(ids, text, self.spelling)
                sequence = self._scoring_sequence(prompt, scope)
                prepared.scorers.append(Scorer(index, sequence, self.spelling, request.logprobs, offsets))

    def _scoring_sequence(self, prompt: Prompt, scope: bytes) -> Sequence:
        if self.backend.provenance(len(prompt.ids)) != self.backend.provenance(1):
            message = "This backbone rescales its positions for a prompt so long, which echo can't score. Shorten it."
            raise ApiError(message, "echo")
        with blaming("echo"):
            sequence = scoring_sequence(self.model, prompt.ids, scope)
        self._capacity(prompt, sequence.options)
        return sequence

    def _choices(
        self, request: Request, prompts: list[Prompt], options_by_prompt: list[Options], rules: Rules, scope: bytes
    ) -> list[Choice]:
        choices: list[Choice] = []
        for prompt, options in zip(prompts, options_by_prompt, strict=True):
            guide = rules.guide(self.spelling, options.max_new_tokens)
            encoded = self._encode_images(prompt, scope)  # This comes last, as the vision encoder is slow.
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
        return choices

    def _read_prompts(self, request: Request, reservation: Reservation) -> tuple[list[Prompt], Rules]:
        with blaming("response_format"):
            check_schema_size(request.schema)
        if not isinstance(request.prompt, Conversation):
            prompts = [raw_prompt(self.tokenizer, prompt) for prompt in request.prompt]
            return prompts, Rules(request.schema, request.stops)
        template = self.template.beside_schema(request.schema)
        prompt = chat_prompt(self.model, template, request.prompt, reservation)
        return [prompt], chat_rules(template, request.prompt, prompt.ids, request.schema, request.stops)

    def _fitting_options(self, request: Request, prompt: Prompt, rules: Rules) -> Options:
        """The options for a prompt, with a length that fits the limits, the context and the KV cache."""
        length = len(prompt.ids)
        if length >= self.context:
            raise context_overflow(prompt.param, length, self.context - 1, f"the context of {self.context} tokens")
        with blaming(prompt.param):
            check_ids([prompt.ids], self.vocab_size)
        wanted = self.limits.max_new_tokens if request.max_tokens is None else max(request.max_tokens, 1)
        room = min(wanted, self.limits.max_new_tokens, self.context - length)
        options = self._options(request, length, room, rules)
        capacity = self._capacity(prompt, options)
        return options if length + room <= capacity else self._options(request, length, capacity - length, rules)

    def _capacity(self, prompt: Prompt, options: Options) -> int:
        """The tokens that the KV cache holds for such a sequence. A prompt that fills them is refused."""
        capacity = self.kv_budget.most_tokens(options)
        if not capacity:
            raise ApiError(
                "This server's --kv-cache-mib has no room for one round of this request. Leave out logprobs and "
                "sampling, or start the server with more.",
                code="request_too_large",
            )
        if len(prompt.ids) >= capacity:
            cause = f"the {capacity} tokens that this server's --kv-cache-mib holds"
            raise context_overflow(prompt.param, len(prompt.ids), capacity - 1, cause)
        return capacity

    def _options(self, request: Request, prompt_length: int, room: int, rules: Rules) -> Options:
        for token in request.sampling.logit_bias or ():
            if token >= self.vocab_size:
                raise ApiError(f"logit_bias has the id {token}, outside 0 to {self.vocab_size - 1}.", "logit_bias")
        try:
            return request_options(
                self.model,
                prompt_length,
                **self._decoding(request),
                max_new_tokens=room,
                suppress_tokens=[*rules.banned_tokens, *self.suppressed_tokens],
                tokenizer=self.tokenizer,
                output_logits=request.logprobs is not None,
                return_dict_in_generate=True,
            )
        except ValueError as error:  # A model with a sampler of its own does not take every option.
            raise ApiError(str(error), code="unsupported_parameter") from error

    def _decoding(self, request: Request) -> dict[str, Any]:
        """The options of generate() that say how tokens are picked."""
        if self.model.limits.has_own_sampler:  # It follows a schedule of temperatures, whatever the client sends.
            return vars(request.sampling) | {"temperature": None}
        sampling = with_default_sampling(self.model, vars(request.sampling))
        if request.n > 1 or has_cutoff(sampling):  # Greedy decoding would ignore them.
            sampling.setdefault("temperature", 1.0)
        return sampling | {"method": "speculative"}

    def _bytes_needed(self, request: Request, prompts: list[Prompt], options: list[Options], rules: Rules) -> int:
        """The memory for all answers. Too many log-probabilities are refused, however much memory there is."""
        logprobs_per_token = 0 if request.logprobs is None else 1 + request.logprobs
        rooms = [prompt_options.max_new_tokens for prompt_options in options]
        if request.echo:
            rooms = [room + len(prompt.ids) for room, prompt in zip(rooms, prompts, strict=True)]
        logprobs = request.n * sum(rooms) * logprobs_per_token
        if logprobs > MAX_LOGPROBS:
            message = f"logprobs may come to {logprobs:,} values, and the limit is {MAX_LOGPROBS:,}."
            raise ApiError(f"{message} Ask for fewer tokens, answers or alternatives.", "logprobs")
        schema_bytes = rules.schema_bytes
        return request.n * sum(
            bytes_to_answer(len(prompt.ids), room, room * logprobs_per_token, schema_bytes)
            for prompt, room in zip(prompts, rooms, strict=True)
        )

    def _encode_images(self, prompt: Prompt, scope: bytes) -> EncodedPrompts:
        if not prompt.pixels:
            return EncodedPrompts([prompt.ids], {})
        with blaming(prompt.param):
            return self.model.vision().read([prompt.ids], prompt.pixels, scope)

    def _choice(self, index: int, sequence: Sequence, request: Request, rules: Rules) -> Choice:
        return Choice(
            index, sequence, rules.reader(), self.spelling, request.logprobs or 0, rules.starts_text, request.echo
        )
