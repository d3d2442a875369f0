"""Writing a complete model repository, to a folder or to the Hub: code, configs, weights and a model card."""

import json
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi

from ..files import write_bytes, write_json
from .checkpoint import WEIGHTS_NAME, Weights, write_weights
from .repository_files import read_json

_ENTRY = "auto.py"
"""The Auto classes load this file, and it loads all other code."""
_UNFINISHED = b'raise OSError("A save of this Diffusion LFM repository did not finish. Save it again.")\n'
_MODEL_CLASS = "auto.DiffusionLFMForCausalLM"
_AUTO_MAP = {
    "AutoConfig": "auto.DiffusionLFMConfig",
    "AutoModel": _MODEL_CLASS,
    "AutoModelForCausalLM": _MODEL_CLASS,
    "AutoModelForImageTextToText": _MODEL_CLASS,
    "AutoProcessor": "auto.DiffusionLFMProcessor",
}
_SETTINGS = (
    "format_version",
    "base_model_name_or_path",
    "base_model_revision",
    "denoiser",
    "shift_logits",
    "block_size",
    "steps",
    "prefix_window",
)
_OPTIONAL_SETTINGS = ("drafter_name_or_path", "quantize", "base_profile")
"""config.json has these only if they are set."""
_CARD_NAME = "README.md"
_CARD = """---
{base_model}library_name: transformers
pipeline_tag: text-generation
license: apache-2.0
tags: [diffusion-lfm, block-diffusion, speculative-decoding, custom_code]
---

# Diffusion LFM for {name}

Block-diffusion decoding for {name}: several tokens per forward pass. This repository holds the code and
`diffusion.safetensors`. The backbone's weights and tokenizer are loaded from where `config.json` says, under their own
licence.

```python
from transformers import AutoModel, AutoTokenizer

repo = "."  # this folder, or its Hub id
model = AutoModel.from_pretrained(repo, trust_remote_code=True)
tok = AutoTokenizer.from_pretrained(repo, trust_remote_code=True)
chat = [{{"role": "user", "content": "Why is the sky blue?"}}]
inputs = tok.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tok.decode(model.generate(**inputs, max_new_tokens=128)[0]))
```
"""


def save_repository(
    folder: Path, code: dict[str, bytes], config: Any, generation: dict[str, Any], weights: Weights, card: bool = True
) -> None:
    """Save into `folder`, replacing each file atomically. The user's own files stay, and so does any model card.

    `code` maps relative paths to their content, and `generation` holds the defaults of `generate()`.
    """
    with saving_code(folder, code, config.model_type):
        if card and not (folder / _CARD_NAME).exists():
            write_bytes(folder / _CARD_NAME, _model_card(config, weights).encode())
        write_weights(folder / WEIGHTS_NAME, weights)
        _write_configs(folder, config, generation)


@contextmanager
def saving_code(folder: Path, code: dict[str, bytes], model_type: str) -> Iterator[None]:
    """Save the code after the body of the `with`, which must write the configs that lead to the entry file.

    Until all of the code is written, the entry file only raises an error, so a mix of two versions never runs.
    """
    if folder.is_file():
        raise OSError(f"{folder} is a file. Give a folder to save into.")
    changed = {name for name, content in code.items() if _content(folder / name) != content}
    _check_overwriting(folder, model_type, sorted(changed))
    if changed:
        write_bytes(folder / _ENTRY, _UNFINISHED)
    yield
    if changed:
        for name in [*sorted(changed - {_ENTRY}), _ENTRY]:
            write_bytes(folder / name, code[name])


def is_saved(folder: Path) -> bool:
    """Whether a save into `folder` ran to its end."""
    written = all((folder / name).is_file() for name in (WEIGHTS_NAME, "config.json"))
    return written and _content(folder / _ENTRY) != _UNFINISHED


def push_repository(
    save: Callable[[str], None],
    base: str,
    repo_id: str,
    *,
    private: bool | None = None,
    token: bool | str | None = None,
    commit_message: str | None = None,
    commit_description: str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
) -> Any:
    """Upload what `save` writes into a folder, in one commit. `base` is the backbone's Hub id or path."""
    if Path(base).is_absolute():
        warnings.warn(
            f"The backbone is the local folder {base}, so others must load this repository with base_model=. "
            "To record a Hub id, load it with base_model=ID before pushing.",
            stacklevel=3,
        )
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if revision and not revision.startswith("refs/pr"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    has_card = any(entry.path == _CARD_NAME for entry in api.list_repo_tree(repo_id, revision=revision))
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        if has_card:
            Path(folder, _CARD_NAME).unlink()
        files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
        return api.create_commit(
            repo_id,
            [CommitOperationAdd(file.relative_to(folder).as_posix(), file) for file in files],
            commit_message=commit_message or "Upload Diffusion LFM",
            commit_description=commit_description,
            revision=revision,
            create_pr=create_pr,
        )


def _content(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None


def _check_overwriting(folder: Path, model_type: str, code_names: Iterable[str]) -> None:
    """Refuse to write over another model, or over a file of the user's that has the name of one of ours."""
    config_file = folder / "config.json"
    saved = read_json(config_file) if _content(config_file) else {}
    if saved and saved.get("model_type") != model_type:
        raise OSError(f"{folder} holds another model, whose config.json would be lost. Save into another folder.")
    if saved.get("auto_map", {}).get("AutoModel") == _MODEL_CLASS:
        return  # An earlier save wrote the files of these names.
    for name in code_names:
        # A repository whose config does not lead to the entry file was saved with our other root modules only.
        saved_earlier = bool(saved) and name != _ENTRY and "/" not in name
        if not saved_earlier and _content(folder / name) not in (None, _UNFINISHED):
            raise OSError(f"{folder} has its own {name}, which would be lost. Move it, or save into another folder.")


def _model_card(config: Any, weights: Weights) -> str:
    base = config.base_model_name_or_path
    if Path(base).is_absolute():  # The Hub refuses a card whose base_model is a path.
        card = _CARD.format(base_model="", name=Path(base).name)
    else:
        hub_id = "/".join(base.split("/")[:2])  # A GGUF file's name goes on after that of its repository.
        card = _CARD.format(base_model=f"base_model: {json.dumps(hub_id)}\n", name=base)
    if recipe := weights.metadata.get("recipe"):
        card += f"\n## Training\n\n```json\n{json.dumps(json.loads(recipe), indent=2)}\n```\n"
    return card


def _write_configs(folder: Path, config: Any, generation: dict[str, Any]) -> None:
    # Greedy is the default anyway. If the file said so, `transformers serve` would ignore a request's temperature.
    if not generation.get("do_sample"):
        generation = {name: value for name, value in generation.items() if name != "do_sample"}
    write_json(folder / "generation_config.json", generation)
    write_json(folder / "tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["auto.DiffusionLFMTokenizer", None]}})
    # `transformers serve` looks the architecture up in transformers itself, so it must be the Auto class.
    settings = {"model_type": config.model_type, "architectures": ["AutoModelForCausalLM"], "auto_map": _AUTO_MAP}
    settings |= {name: getattr(config, name) for name in _OPTIONAL_SETTINGS if getattr(config, name)}
    settings |= {name: getattr(config, name) for name in _SETTINGS}
    write_json(folder / "config.json", settings)
