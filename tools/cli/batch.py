"""`generate --prompts`: answering a file in batches, which processes share, and which `--output` makes resumable.

A record's answer never depends on the batch that it is in. So the batch size and the number of processes are no part
of a run's settings, and may change when it resumes.
"""

import hashlib
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from accelerate.utils import gather_object

from ...engine.decode.options import DEFAULT_NEW_TOKENS
from ...engine.files import write_bytes
from ...engine.prompts.conversation import prompt_ids
from ..chat import Messages, answer_batch
from ..chunks import consecutive, in_chunks, read_chunks
from ..console import processes, progress, warn
from ..migrations import PromptFiles, open_batch_run
from ..private import is_public
from ..records import Record, read_records
from ..template import PromptTemplate
from ..workspace import WEIGHTS, Run, claim, digest, stored_run
from .rows import Answer, output_line

Loader = Callable[[], tuple[Any, Any]]
"""Loads the model and its tokenizer. That is slow, so whatever can be checked without them comes first."""


def answer_file(args: Namespace, options: dict[str, Any], load: Loader) -> None:
    """Answer the records of `args.prompts`, into `args.output` or onto stdout. The `options` go to generate()."""
    job = _Job(args, options)
    if args.output:
        job.save_answers(load, args.output)
    else:
        job.print_answers(load)


class _Job:
    """A file of prompts, and how the command asks them."""

    def __init__(self, args: Namespace, options: dict[str, Any]) -> None:
        self.args = args
        self.options = options
        self.structured = "json_schema" in options
        self.template = None if args.prompt_template is None else PromptTemplate(args.prompt_template)
        self.records = read_records(args.prompts, self.template)
        self.public = is_public(args.prompts)

    def print_answers(self, load: Loader) -> None:
        answerer = self._answerer(load, Run.new())
        for line in self._lines(self._answers_in_waves(answerer)):
            if processes().is_main_process:
                print(line, end="", flush=True)

    def _answers_in_waves(self, answerer: "_Answerer") -> Iterator[Answer]:
        """In each wave every process answers one batch, so that the answers come out in order as they are made."""
        state = processes()
        batches = consecutive(range(len(self.records)), self.args.batch_size)
        for wave in progress(range(0, len(batches), state.num_processes), desc="Answering", unit="batch"):
            number = wave + state.process_index
            yield from gather_object(answerer.answer(batches[number]) if number < len(batches) else [])

    def save_answers(self, load: Loader, output: Path) -> None:
        if output.is_dir():
            raise IsADirectoryError(f"--output {output} is a folder. Give a file's name, such as answers.jsonl.")
        folder = output.with_name(f"{output.name}.work")
        settings = self._settings()
        run = self._open_run(output, folder)
        run.check_same(settings, output)
        answers_folder = folder / run.inherited.get("answers_folder", "")
        parse = partial(Answer.load, structured=self.structured)
        count = len(self.records)
        finished = output.exists()
        processes().wait_for_everyone()  # The main process may have been migrating the answers.
        if finished and len(read_chunks(answers_folder, count, parse)) < count:
            raise FileExistsError(
                f"{output} exists, and the run in {folder} is unfinished. Move the file, or choose another --output."
            )

        answerer = self._answerer(load, run)
        claim(output, folder, run, settings | answerer.settings())
        if finished:
            warn(f"{output} is finished, and was left as it is. Delete it to have it written again from {folder}.")
            return

        def work(indexes: range) -> list[str]:
            return [answer.stored() for answer in answerer.answer(indexes)]

        answers = in_chunks(answers_folder, count, self.args.batch_size, work, parse, "Answering")
        self._write(output, "".join(self._lines(answers)))

    def _settings(self) -> dict[str, Any]:
        """Return the run's settings that are known without the model. `compile` changes only the speed."""
        return {
            "dtype": self.args.dtype,
            "no_think": self.args.no_think,
            "options": {name: value for name, value in self.options.items() if name != "compile"},
            "prompts": self._digest(self.records),
        }

    def _open_run(self, output: Path, folder: Path) -> Run:
        marker = stored_run(output, folder)
        if marker is None:
            return Run.new()
        files = PromptFiles(self.records, partial(read_records, self.args.prompts, self.template), self._digest)
        model_names = {name: getattr(self.args, name) for name in ("model", "base_model", "base_revision")}
        return open_batch_run(marker, folder, files, model_names)

    def _write(self, output: Path, content: str) -> None:
        if not processes().is_main_process:
            return
        if output.exists():
            raise FileExistsError(f"{output} appeared during the run. Move it, and repeat the command.")
        # The output repeats the prompts, so it is no more readable than their file.
        write_bytes(output, content.encode(), private=not self.public)

    def _chat(self, record: Record) -> Messages:
        """Return what is asked for a record. Its own system message takes the place of --system."""
        if not self.args.system or record.messages[0]["role"] == "system":
            return record.question
        return [{"role": "system", "content": self.args.system}, *record.question]

    def _digest(self, records: list[Record]) -> str:
        return digest([self._chat(record) for record in records])

    def _answerer(self, load: Loader, run: Run) -> "_Answerer":
        model, tokenizer = load()
        run.fix_date(tokenizer)
        prompts = []
        for record in self.records:
            with record.blamed():
                if model.reads_images and record.names_images:
                    raise ValueError("it names an image, and --prompts reads none. Ask about it with --image.")
                prompt = prompt_ids(tokenizer, self._chat(record), self.args.no_think)
            record.check_fits(len(prompt) + self.options.get("max_new_tokens", 1), model.limits.context)
            prompts.append(prompt)
        return _Answerer(model, tokenizer, prompts, self.options)

    def _lines(self, answers: Iterable[Answer]) -> Iterator[str]:
        """Yield the lines of the output, and then warn about the rows that need a second look."""
        steered = 0
        unfinished = 0
        for index, (record, answer) in enumerate(zip(self.records, answers, strict=True)):
            if answer.steered:
                steered += 1
            if not answer.finished:
                unfinished += 1
            yield output_line(index, record, self._chat(record), answer, self.structured)
        total = len(self.records)
        cure = "Raise --max-new-tokens."
        if steered:
            warn(f'The token budget ended in {steered} of {total} answers ("steered"): values may be filler. {cure}')
        if unfinished and self.structured:
            warn(f'{unfinished} of {total} answers were cut short or are invalid ("finished": false). {cure}')


class _Answerer:
    """A loaded model, and the ids of every prompt that it is to answer."""

    def __init__(self, model: Any, tokenizer: Any, prompts: list[list[int]], options: dict[str, Any]) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.prompts = prompts
        self.options = options
        self.defaults = model.generation_config.to_diff_dict()

    def settings(self) -> dict[str, Any]:
        """Return the run's settings that come from the model's files, which may change while their names stay."""
        weights = self.model.source.fingerprint()
        if self.model.config.quantize:
            weights += f" in {self.model.config.quantize}"
        settings = {
            WEIGHTS: weights,
            "generation_config": digest(self.defaults | {"transformers_version": None}),
            "tokenised prompts": digest(self.prompts),
        }
        # Under an exact method the text is the backbone's alone, and the adapter may change.
        options = self.defaults | self.options
        if any(name in options or name == options.get("method") for name in ("steps", "threshold")):
            settings["adapter's weights"] = _adapter_fingerprint(self.model)
        return settings

    def answer(self, indexes: range) -> list[Answer]:
        """Answer the prompts at these indexes, each as it would be answered alone."""
        groups = defaultdict(list)
        for index in indexes:
            length = len(self.prompts[index])
            groups[length if self._length_matters(length) else None].append(index)
        answers: dict[int, Answer] = {}
        for group in groups.values():
            answers.update(zip(group, self._answer_together(group), strict=True))
        return [answers[index] for index in indexes]

    def _length_matters(self, length: int) -> bool:
        """Whether a prompt of this length can share a call only with prompts of the same length.

        generate() counts `max_length` and `min_length` from the longest prompt of the call. It also shortens the
        default budget of all rows to what the context leaves after that prompt.
        """
        if self.defaults.get("max_length") or self.defaults.get("min_length"):
            return True
        context = self.model.limits.context
        if context is None or "max_new_tokens" in self.options:
            return False
        budget = self.defaults.get("max_new_tokens") or DEFAULT_NEW_TOKENS
        return length + max(budget, self.defaults.get("min_new_tokens") or 0) > context

    def _answer_together(self, indexes: list[int]) -> list[Answer]:
        options = dict(self.options)
        if "seed" in options:
            options["seed"] = [Random(f"{options['seed']} {index}").getrandbits(62) for index in indexes]
        tokens, result = answer_batch(self.model, [self.prompts[index] for index in indexes], **options)
        texts = self.tokenizer.batch_decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        rows = zip(texts, result.finish_reasons, result.stats["steered_rows"], strict=True)
        return [Answer(text, reason == "stop", steered) for text, reason, steered in rows]


def _adapter_fingerprint(model: Any) -> str:
    fingerprint = hashlib.sha256()
    for name, weight in model.named_parameters():
        if not name.startswith("backbone."):
            fingerprint.update(weight.detach().float().cpu().numpy().tobytes())
    return fingerprint.hexdigest()
