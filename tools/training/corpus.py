"""The training text: answers that the user brings, and answers that the frozen backbone writes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from ..chat import NO_THINK_IGNORED, answer_batch, eos_ids, honours_no_think, prompt_ids, user
from ..images import Scene, showing
from ..records import Record
from ..workspace import in_chunks, revision, warn
from .example import Example
from .prompts import Exchange, Task, derived_tasks, openers, user_turn_start
from .recipe import Recipe
from .traces import Traces

BATCH = 32
SAMPLING_TEMPERATURE = 0.7
DEFAULT_WRITTEN = 4096
ENDLESS = 10**6  # prompts to write, where the clock decides
LONGEST_WRITTEN = 64
# For estimates:
WRITTEN_PROMPT = 110  # tokens of the template, and of a question or a document
ANSWER_SHARE = 0.75  # of `max_new_tokens`


class Item(NamedTuple):
    """One of the user's prompts, and its answer if that is given."""

    task: Task
    prompt: Scene
    answer: list[int] | None


class Corpus:
    """Collects examples. Generated text is kept in `folder` batch by batch, so that none is generated twice."""

    def __init__(
        self, model: Any, recipe: Recipe, records: list[Record], folder: Path, traces: Traces, compiled: bool | None
    ) -> None:
        self.model, self.tokenizer, self.recipe, self.folder = model, model.default_tokenizer(), recipe, folder
        self.traces, self.compiled, self.revision = traces, compiled, revision(folder)
        self.context = model.limits.context or 2**62
        self.examples: dict[str, Example] = {}
        self.pool: list[Exchange] = []
        if recipe.no_think and not honours_no_think(self.tokenizer):
            warn(NO_THINK_IGNORED)
        ordered = _in_turns(records, Random(f"{recipe.seed} records")) if recipe.minutes else records
        self.items = [item for record in ordered for item in self._items(record)]
        usual = 0 if records else ENDLESS if recipe.minutes else DEFAULT_WRITTEN
        count = usual if recipe.write_prompts is None else recipe.write_prompts
        self.fresh = -(-count // (8 if records and self.revision < 2 else 2))
        self.derived = count - self.fresh

    def __len__(self) -> int:
        """Prompts in all."""
        return len(self.items) + self.fresh + self.derived

    def lengths(self) -> tuple[float, float]:
        """The tokens to expect of a prompt, and of an answer."""
        written, guess = self.fresh + self.derived, ANSWER_SHARE * self.recipe.max_new_tokens
        prompts = sum(len(item.prompt.ids) for item in self.items) + written * WRITTEN_PROMPT
        answers = sum(guess if item.answer is None else len(item.answer) for item in self.items) + written * guess
        return prompts / max(len(self), 1), answers / max(len(self), 1)

    def build(self, rounds: Iterable[int]) -> list[Example]:
        """Each round takes so many prompts, of every kind its share, so that the mixture holds wherever they end."""
        done, total = 0, max(len(self), 1)
        for number, size in enumerate(rounds, 1):
            given, fresh, derived = (
                range(-(-count * done // total), -(-count * (done + size) // total))
                for count in (len(self.items), self.fresh, self.derived)
            )
            self._round(f"round-{number}/" if self.recipe.minutes else "", given, fresh, len(derived))
            done += size
        if not self.examples:
            raise ValueError("No answer has two tokens or more, so there is nothing to learn. Give other --prompts.")
        return list(self.examples.values())

    def _round(self, place: str, given: range, fresh: range, derived: int) -> None:
        items = self.items[given.start : given.stop]
        for task, prompt, answer in items:
            if answer is not None:
                self._add(task, prompt, answer)
        unanswered = [item.task for item in items if item.answer is None]
        self._answer(place, "given", [task for task in unanswered if not task.images])
        self._answer(place, "image", [task for task in unanswered if task.images])
        self._answer(place, "fresh", self._write_prompts(place, fresh))
        rng = Random(f"{self.recipe.seed} {place}tasks")
        self._answer(place, "derived", derived_tasks(self.pool, derived, rng, self.revision))
        self.traces.complete(list(self.examples.values()))

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _prompt(self, task: Task) -> Scene:
        messages = showing(task.messages, len(task.images))
        ids = prompt_ids(self.tokenizer, messages, self.recipe.no_think, switch=self.revision >= 1)
        return Scene(self.model, ids + self._encode(task.opening), task.images)

    def _add(self, task: Task, prompt: Scene, answer: list[int]) -> None:
        if len(answer) > 1:
            example = Example.of(prompt, answer)
            self.examples[example.key] = example
        if not task.images and (text := self.tokenizer.decode(answer, skip_special_tokens=True).strip()):
            self.pool.append((task.messages[-1]["content"], text))

    def _items(self, record: Record) -> list[Item]:
        """Each given answer, whole, and the last question if it has none."""
        eos, items = eos_ids(self.model), []
        ending = [self.tokenizer.eos_token_id] if self.tokenizer.eos_token_id in eos else eos[:1]
        messages = record.question if self.recipe.reanswer else record.messages
        if messages[-1]["role"] != "assistant":
            task = Task(messages, images=record.images)
            with record.blamed():
                length = len((prompt := self._prompt(task)).ids)
            record.check_fits(length + self.recipe.max_new_tokens, self.context)
            items.append(Item(task, prompt, None))
        for i in range(len(messages) - 1, 0, -1):  # longest first, so that what can't fit is tokenised once
            if messages[i]["role"] == "assistant":
                shown = record.images if any(turn["role"] == "user" for turn in messages[:i]) else ()
                task, finished = Task(messages[:i], images=shown), record.finished or i < len(record.messages) - 1
                with record.blamed():
                    prompt, answer = self._prompt(task), self._encode(messages[i]["content"]) + ending * finished
                    length = len(prompt.ids) + len(answer)
                record.check_fits(length, self.context)
                items.append(Item(task, prompt, answer))
        return items[::-1]

    def _generate(
        self, name: str, prompts: list[Scene], temperatures: list[float], limit: int, traced: bool
    ) -> list[list[int]]:
        def work(first: int, chunk: Sequence[Scene]) -> list[list[int]]:
            options = {
                "max_new_tokens": limit,
                "temperature": temperatures[first : first + len(chunk)],
                "top_p": 0.95,
                "seed": Random(f"{self.recipe.seed} {name} {first}").getrandbits(62),
                "compile": self.compiled,
            }
            if not traced:
                return answer_batch(self.model, [prompt.ids for prompt in chunk], **options)[0]
            written = self.traces.tracer.write(self.model, chunk, **options)
            for example, trace in written:
                self.traces.keep(example, trace)
            return [example.answer for example, _ in written]

        label = name.replace("-", " ").replace("/", ": ").capitalize()
        size = 1 if any(prompt.files for prompt in prompts) else BATCH  # pixels are large, and the tower is the cost
        return list(in_chunks(self.folder / name, prompts, size, work, self._stored_answer, label))

    def _stored_answer(self, tokens: Any) -> list[int]:
        size = self.model.config.vocab_size
        if not isinstance(tokens, list) or not all(type(token) is int and 0 <= token < size for token in tokens):
            raise ValueError("an answer is not a list of the backbone's token ids")
        return tokens

    def _answer(self, place: str, kind: str, tasks: list[Task]) -> None:
        rng, limit = Random(f"{self.recipe.seed} {place}{kind}"), self.recipe.max_new_tokens
        # Only a task that we built ourselves can be unfit here: `_items` has checked the user's.
        asked = [(task, one) for task in tasks if not (one := self._prompt(task)).has_stray_placeholder]
        fitting = [(task, one) for task, one in asked if len(one.ids) + limit <= self.context]
        temperatures = [SAMPLING_TEMPERATURE * (rng.random() < self.recipe.sampled_share) for _ in fitting]
        prompts = [prompt for _, prompt in fitting]
        answers = self._generate(f"{place}answers-to-{kind}-prompts", prompts, temperatures, limit, traced=True)
        for (task, prompt), answer in zip(fitting, answers, strict=True):
            self._add(task, prompt, answer)

    def _write_prompts(self, place: str, numbers: range) -> list[Task]:
        start, beginnings = user_turn_start(self.tokenizer), openers(numbers, self.revision)
        starts = [Scene(self.model, self._encode(start + opener), ()) for opener in beginnings]
        limit = min(LONGEST_WRITTEN, self.recipe.max_new_tokens)
        endings = self._generate(f"{place}written-prompts", starts, [0.9] * len(starts), limit, traced=False)
        texts = (self.tokenizer.decode(ending, skip_special_tokens=True) for ending in endings)
        return [Task(user((opener + text).strip())) for opener, text in zip(beginnings, texts, strict=True)]


def _in_turns(records: list[Record], rng: Random) -> list[Record]:
    """Shuffled, with the categories taking turns, for a run that may not get to the end."""
    seen: Counter[str] = Counter()

    def turn(record: Record) -> int:
        seen[record.category] += 1
        return seen[record.category]

    return sorted(rng.sample(records, len(records)), key=turn)
