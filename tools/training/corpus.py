"""Collecting the training text: answers that the user brings, and answers that the frozen backbone writes.

There are three kinds of prompt. *Given* ones come from the user's records. *Fresh* ones are questions that the backbone
writes itself. *Derived* ones are tasks that `prompts` builds on the answers so far.

A backbone that thinks seldom gets to its reply within an answer's token limit. So where the chat template can switch
thinking off, it does for every other prompt, and the adapter learns to draft both.
"""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from ...engine.prompts.conversation import answer_ids, prompt_ids
from ...engine.prompts.images import showing
from ..chat import NO_THINK_IGNORED, eos_ids, honours_no_think, user
from ..chunks import in_chunks
from ..console import warn
from ..images import Scene
from ..records import Record
from ..workspace import Run
from .example import Example
from .prompts import OPENERS, Exchange, Task, derived_tasks, unfinished_question, without_thinking
from .recipe import Recipe
from .traces import Traces

BATCH = 32
"""Prompts are answered so many at a time. A sampled answer depends on its batch's seed, so this is not an option."""
ANSWER_TEMPERATURE = 0.7
QUESTION_TEMPERATURE = 0.9
TOP_P = 0.95
QUESTION_SHARE = 0.5  # of the prompts that are not given are fresh, and the rest are derived
DEFAULT_WRITTEN = 4096
ENDLESS = 10**6  # the number of prompts to write where only the clock sets a limit
LONGEST_QUESTION = 64  # tokens
# The estimate guesses at lengths with these:
LIMIT_SHARE = 0.75  # A question or an answer has this share of the tokens that it may have.
QUOTED_ANSWERS = 1.3  # A derived prompt has so many earlier answers in it, beside a question.


class MeanLengths(NamedTuple):
    """The tokens to expect for one example."""

    question: float  # These are written before the prompt is made, if it is a fresh one.
    prompt: float
    answer: float


class GivenPrompt(NamedTuple):
    """One of the user's prompts, and its answer if the record has one."""

    task: Task
    prompt: Scene
    answer: list[int] | None


class Corpus:
    """Collects a run's examples. Generated text is kept in `folder` batch by batch, so none is generated twice.

    With `limits_thinking`, half of the answers are without thinking, and derived prompts leave thoughts out.
    """

    def __init__(
        self,
        model: Any,
        recipe: Recipe,
        records: list[Record],
        folder: Path,
        traces: Traces,
        compiled: bool | None,
        run: Run,
        limits_thinking: bool = True,
    ) -> None:
        self.model = model
        self.tokenizer = model.default_tokenizer()
        self.recipe = recipe
        self.folder = folder
        self.traces = traces
        self.compiled = compiled
        self._context = model.limits.context or math.inf
        self._examples: dict[str, Example] = {}  # by their keys
        self._exchanges: list[Exchange] = []  # what derived prompts are built on
        run.fix_date(self.tokenizer)
        if recipe.no_think and not honours_no_think(self.tokenizer):
            warn(NO_THINK_IGNORED)
        self._limits_thinking = limits_thinking
        self._alternates_thinking = limits_thinking and not recipe.no_think and honours_no_think(self.tokenizer)

        if recipe.minutes:
            records = _categories_in_turn(records, Random(f"{recipe.seed} records"))
        self._given = [prompt for record in records for prompt in self._given_prompts(record)]
        written = _prompts_to_write(recipe, records)
        self._fresh_count = math.ceil(written * run.inherited.get("question_share", QUESTION_SHARE))
        self._derived_count = written - self._fresh_count

    def __len__(self) -> int:
        """Return the number of prompts of all kinds."""
        return len(self._given) + self._fresh_count + self._derived_count

    @cached_property
    def template_length(self) -> int:
        """How many tokens the chat template adds to a question. A default system message can have hundreds."""
        return len(self._prompt(Task(user("Hi"))).ids) - 1

    @property
    def _longest_question(self) -> int:
        return min(LONGEST_QUESTION, self.recipe.max_new_tokens)

    def mean_lengths(self) -> MeanLengths:
        question_length = LIMIT_SHARE * self._longest_question
        answer_length = LIMIT_SHARE * self.recipe.max_new_tokens
        written = self._fresh_count + self._derived_count
        prompt_tokens = sum(len(item.prompt.ids) for item in self._given)
        prompt_tokens += written * (self.template_length + question_length)
        prompt_tokens += self._derived_count * QUOTED_ANSWERS * answer_length
        answers = [item.answer for item in self._given if item.answer is not None]
        unanswered = len(self) - len(answers)
        answer_tokens = sum(map(len, answers)) + unanswered * answer_length
        question_tokens = self._fresh_count * question_length
        count = max(len(self), 1)
        return MeanLengths(question_tokens / count, prompt_tokens / count, answer_tokens / count)

    def build(self, rounds: Iterable[int]) -> list[Example]:
        """Answer the prompts in rounds of the given sizes, and return the examples.

        Each round has its share of every kind of prompt, so the mixture holds wherever the rounds end.
        """
        done = 0
        for number, size in enumerate(rounds, 1):
            self._round(f"round-{number}/" if self.recipe.minutes else "", range(done, done + size))
            done += size
        if not self._examples:
            raise ValueError("No answer has two tokens or more, so there is nothing to learn. Give other --prompts.")
        return list(self._examples.values())

    def _round(self, prefix: str, prompts: range) -> None:
        """Answer a stretch of all the prompts. The names of the round's folders and seeds start with `prefix`."""

        def share_of(count: int) -> range:
            total = max(len(self), 1)
            return range(math.ceil(count * prompts.start / total), math.ceil(count * prompts.stop / total))

        unanswered = []
        for index in share_of(len(self._given)):
            task, prompt, answer = self._given[index]
            if answer is None:
                unanswered.append(task)
            else:
                self._add(task, prompt, answer)
        self._answer(prefix, "given", [task for task in unanswered if not task.images])
        self._answer(prefix, "image", [task for task in unanswered if task.images])
        self._answer(prefix, "fresh", self._write_questions(prefix, share_of(self._fresh_count)))
        rng = Random(f"{self.recipe.seed} {prefix}tasks")
        self._answer(prefix, "derived", derived_tasks(self._exchanges, len(share_of(self._derived_count)), rng))
        self.traces.complete(list(self._examples.values()))

    def _add(self, task: Task, prompt: Scene, answer: list[int]) -> None:
        if len(answer) > 1:
            example = Example.of(prompt, answer)
            self._examples[example.key] = example
        text = self._text(answer).strip()
        if self._limits_thinking:
            text = without_thinking(text)
        if text and not task.images:
            self._exchanges.append(Exchange(task.messages[-1]["content"], text))

    def _text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _prompt(self, task: Task) -> Scene:
        messages = showing(task.messages, len(task.images))
        ids = prompt_ids(self.tokenizer, messages, self.recipe.no_think or task.no_think)
        return Scene(self.model, ids + answer_ids(self.tokenizer, task.opening), task.images)

    def _given_prompts(self, record: Record) -> list[GivenPrompt]:
        """Return a prompt for each answer in the record, and one for its last question if that has no answer."""
        messages = record.question if self.recipe.reanswer else record.messages
        prompts = []
        # The longest comes first, so that a record that can't fit is tokenised only once.
        if messages[-1]["role"] != "assistant":
            task = Task(messages, images=record.images)
            prompts.append(self._fitting_prompt(record, task, None))
        for index in reversed(range(1, len(messages))):
            if messages[index]["role"] == "assistant":
                earlier = messages[:index]
                images = record.images if any(turn["role"] == "user" for turn in earlier) else ()
                prompts.append(self._fitting_prompt(record, Task(earlier, images=images), index))
        return prompts[::-1]

    def _fitting_prompt(self, record: Record, task: Task, answer_turn: int | None) -> GivenPrompt:
        """Tokenise a task and the record's turn that answers it, and refuse them if they exceed the context."""
        with record.blamed():
            prompt = self._prompt(task)
            answer = None if answer_turn is None else self._given_answer(record, answer_turn)
            answer_length = self.recipe.max_new_tokens if answer is None else len(answer)
            length = len(prompt.ids) + answer_length
        record.check_fits(length, self.model.limits.context)
        return GivenPrompt(task, prompt, answer)

    def _given_answer(self, record: Record, turn: int) -> list[int]:
        ids = answer_ids(self.tokenizer, record.messages[turn]["content"])
        if turn == len(record.messages) - 1 and not record.finished:
            return ids
        endings = eos_ids(self.model)
        if self.tokenizer.eos_token_id in endings:
            return [*ids, self.tokenizer.eos_token_id]
        return ids + endings[:1]

    def _answer(self, prefix: str, kind: str, tasks: list[Task]) -> None:
        """Have the backbone answer the tasks, and add them to the examples."""
        if self._alternates_thinking:  # The halves go apart, so that a batch shares its whole system message.
            self._answer_together(prefix, f"plain-{kind}", [task._replace(no_think=True) for task in tasks[::2]])
            tasks = tasks[1::2]
        self._answer_together(prefix, kind, tasks)

    def _answer_together(self, prefix: str, kind: str, tasks: list[Task]) -> None:
        limit = self.recipe.max_new_tokens
        asked = [(task, self._prompt(task)) for task in tasks]
        # Only a task that we built ourselves can be too long here, since the user's have been checked.
        asked = [(task, prompt) for task, prompt in asked if len(prompt.ids) + limit <= self._context]
        rng = Random(f"{self.recipe.seed} {prefix}{kind}")
        temperatures = [ANSWER_TEMPERATURE if rng.random() < self.recipe.sampled_share else 0.0 for _ in asked]
        prompts = [prompt for _, prompt in asked]
        answers = self._generate(f"{prefix}answers-to-{kind}-prompts", prompts, temperatures, limit, traced=True)
        for (task, prompt), answer in zip(asked, answers, strict=True):
            self._add(task, prompt, answer)

    def _write_questions(self, prefix: str, numbers: range) -> list[Task]:
        """Have the backbone finish users' questions, of which it is shown the first words."""
        openers = [OPENERS[number % len(OPENERS)] for number in numbers]
        starts = {opener: unfinished_question(self.tokenizer, opener) for opener in set(openers)}
        prompts = [Scene(self.model, starts[opener], ()) for opener in openers]
        temperatures = [QUESTION_TEMPERATURE] * len(prompts)
        endings = self._generate(
            f"{prefix}written-prompts", prompts, temperatures, self._longest_question, traced=False
        )
        tasks = []
        for opener, ending in zip(openers, endings, strict=True):
            question = opener + self._text(ending)
            tasks.append(Task(user(question.strip())))
        return tasks

    def _generate(
        self, name: str, prompts: list[Scene], temperatures: list[float], limit: int, traced: bool
    ) -> list[list[int]]:
        """Continue the prompts, or read what the folder `name` has of that. If `traced`, their traces are kept too."""

        def work(indexes: range) -> list[list[int]]:
            batch = [prompts[index] for index in indexes]
            options = {
                "max_new_tokens": limit,
                "temperature": [temperatures[index] for index in indexes],
                "top_p": TOP_P,
                "seed": Random(f"{self.recipe.seed} {name} {indexes.start}").getrandbits(62),
                "compile": self.compiled,
            }
            if not traced:
                return self.traces.tracer.answer(self.model, [prompt.ids for prompt in batch], **options)
            written = self.traces.tracer.write(self.model, batch, **options)
            for example, trace in written:
                self.traces.keep(example, trace)
            return [example.answer for example, _ in written]

        label = name.replace("-", " ").replace("/", ": ").capitalize()
        # Pixels take much memory, and batching would not shorten the vision encoder's work.
        size = 1 if any(prompt.files for prompt in prompts) else BATCH
        return in_chunks(self.folder / name, len(prompts), size, work, self._stored_answer, label)

    def _stored_answer(self, tokens: Any) -> list[int]:
        size = self.model.config.vocab_size
        if not isinstance(tokens, list) or not all(type(token) is int and 0 <= token < size for token in tokens):
            raise ValueError("an answer is not a list of the backbone's token ids")
        return tokens


def _prompts_to_write(recipe: Recipe, records: list[Record]) -> int:
    if recipe.write_prompts is not None:
        return recipe.write_prompts
    if records:
        return 0
    return ENDLESS if recipe.minutes else DEFAULT_WRITTEN


def _categories_in_turn(records: list[Record], rng: Random) -> list[Record]:
    """Shuffle the records and let their categories take turns, for a run that may not get to the end of them."""
    seen: Counter[str] = Counter()

    def rank_in_category(record: Record) -> int:
        seen[record.category] += 1
        return seen[record.category]

    return sorted(rng.sample(records, len(records)), key=rank_in_category)
