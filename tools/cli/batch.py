"""`generate` over a file: batches shared among processes, in the file's order, resumable."""

import hashlib
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from accelerate.utils import gather_object

from ...engine.files import write_bytes
from ..chat import Messages, answer_batch, prompt_ids
from ..records import Record, read_records
from ..template import PromptTemplate
from ..workspace import (
    check_owner,
    chunk_files,
    claim,
    digest,
    in_chunks,
    processes,
    progress,
    read_marker,
    revision,
    warn,
)
from .rows import Answer, output_line

_WEIGHTS = "backbone's weights"


def _work_folder(output: Path) -> Path:
    return output.with_name(f"{output.name}.work")


def _model_settings(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """What decides the answers in the model's files, which may change while their names stay."""
    defaults = model.generation_config.to_diff_dict() | {"transformers_version": None}
    settings = {_WEIGHTS: model.source.fingerprint(), "generation_config": digest(defaults)}
    if model.config.quantize:
        settings[_WEIGHTS] += f" in {model.config.quantize}"
    if {"steps", "threshold"} & {*options, options.get("method")}:  # an exact method's text is the backbone's alone
        added = hashlib.sha256()
        for name, weight in model.named_parameters():
            if not name.startswith("backbone."):
                added.update(weight.detach().float().cpu().numpy().tobytes())
        settings["adapter's weights"] = added.hexdigest()
    return settings


class Batch:
    """`chats` are what is asked for each record. `settings` identify the run, and `options` go to generate()."""

    def __init__(
        self, records: list[Record], chats: list[Messages], settings: dict[str, Any], options: dict[str, Any]
    ) -> None:
        self.records, self.chats, self.options = records, chats, options
        self.settings: dict[str, Any] = settings | {"prompts": digest(chats)}
        self.size: int = settings["batch_size"]
        self.structured = "json_schema" in options

    def check_output(self, output: Path) -> None:
        """Refuse an output that is not ours. It needs no model, so it can come before one loads."""
        if output.is_dir():
            raise IsADirectoryError(f"--output {output} is a folder. Give a file's name, such as answers.jsonl.")
        folder = _work_folder(output)
        resuming = check_owner(output, folder, self.settings)
        marker = read_marker(folder) if resuming else None
        if marker and (added := self.options.keys() - marker["settings"].keys() - {"json_schema"}):
            raise ValueError(f"{output} holds a run without {min(added)}. Leave it out, or choose another --output.")
        chunks = chunk_files(folder, len(self.records), self.size).values()
        if output.exists() and not (resuming and all(file.exists() for file in chunks)):
            raise FileExistsError(
                f"{output} exists, and the run in {folder} is unfinished. Move the file, or choose another --output."
            )

    def save(self, model: Any, tokenizer: Any, output: Path) -> None:
        folder = _work_folder(output)
        marker = read_marker(folder) if check_owner(output, folder, self.settings) else None
        prompts = self._prompts(model, tokenizer, marker is None or revision(folder) >= 1)
        finished = output.exists()
        claim(
            output,
            folder,
            self.settings | _model_settings(model, self.options) | {"tokenised prompts": digest(prompts)},
        )
        if finished:
            warn(f"{output} is finished, and was left as it is. Delete it to have it written again from {folder}.")
            return
        if marker and _WEIGHTS not in marker["settings"]:
            warn(f"{folder} does not record the backbone's weights. If they have changed since, delete it.")

        def work(first: int, chunk: Sequence[list[int]]) -> list[str]:
            return [answer.stored() for answer in self._answer(model, tokenizer, first, chunk)]

        load = partial(Answer.load, structured=self.structured)
        content = "".join(self._lines(in_chunks(folder, prompts, self.size, work, load, "Answering")))
        if processes().is_main_process:
            if output.exists():
                raise FileExistsError(f"{output} appeared during the run. Move it, and repeat the command.")
            write_bytes(output, content.encode())

    def print(self, model: Any, tokenizer: Any) -> None:
        state, prompts = processes(), self._prompts(model, tokenizer, switch=True)

        def answers() -> Iterator[Answer]:
            for wave in progress(
                range(0, len(prompts), self.size * state.num_processes), desc="Answering", unit="batch"
            ):
                first = wave + self.size * state.process_index
                chunk = prompts[first : first + self.size]
                yield from gather_object(self._answer(model, tokenizer, first, chunk) if chunk else [])

        for line in self._lines(answers()):
            if state.is_main_process:
                print(line, end="", flush=True)

    def _prompts(self, model: Any, tokenizer: Any, switch: bool) -> list[list[int]]:
        prompts = []
        for record, chat in zip(self.records, self.chats, strict=True):
            with record.blamed():
                if model.reads_images and record.names_images:
                    raise ValueError("it names an image, and --prompts reads none. Ask about it with --image.")
                prompts.append(prompt_ids(tokenizer, chat, self.settings["no_think"], switch))
            record.check_fits(len(prompts[-1]) + self.options.get("max_new_tokens", 1), model.limits.context)
        return prompts

    def _answer(self, model: Any, tokenizer: Any, first: int, prompts: Sequence[list[int]]) -> list[Answer]:
        options = self.options
        seed = {"seed": Random(f"{options['seed']} {first}").getrandbits(62)} if "seed" in options else {}
        answers, result = answer_batch(model, list(prompts), **options | seed)
        texts = tokenizer.batch_decode(answers, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        rows = zip(texts, result.finish_reasons, result.stats["steered_rows"], strict=True)
        return [Answer(text, reason == "stop", steered) for text, reason, steered in rows]

    def _lines(self, answers: Iterable[Answer]) -> Iterator[str]:
        """The output, and after it a warning about the rows that need a second look."""
        steered = unfinished = 0
        for index, answer in enumerate(answers):
            steered, unfinished = steered + bool(answer.steered), unfinished + (not answer.finished)
            yield output_line(index, self.records[index], self.chats[index], answer, self.structured)
        total, cure = len(self.records), "Raise --max-new-tokens."
        if steered:
            warn(f'The token budget ended in {steered} of {total} answers ("steered"): values may be filler. {cure}')
        if unfinished and self.structured:
            warn(f'{unfinished} of {total} answers were cut short or are invalid ("finished": false). {cure}')


def answer_file(args: Namespace, options: dict[str, Any], load: Callable[[], tuple[Any, Any]]) -> None:
    """Answer `args.prompts`. `options` go to generate(), and `load` returns the model and its tokenizer."""
    template = None if args.prompt_template is None else PromptTemplate(args.prompt_template)
    records = read_records(args.prompts, template)
    opening = [{"role": "system", "content": args.system}] if args.system else []
    chats = [
        record.question if record.messages[0]["role"] == "system" else opening + record.question for record in records
    ]
    names = ("model", "base_model", "base_revision", "dtype", "no_think", "batch_size")
    settings = {name: getattr(args, name) for name in names} | options | {"compile": bool(args.compile)}
    settings["schema"] = settings.pop("json_schema", None)
    batch = Batch(records, chats, settings, options)
    if args.output:
        batch.check_output(args.output)
        batch.save(*load(), args.output)
    else:
        batch.print(*load())
