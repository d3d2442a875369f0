"""Any build of llama-server as a contender, given by its command line: with its own speculation, or a fork's."""

import shlex
import shutil
from contextlib import ExitStack
from dataclasses import dataclass

from .contenders import Case, Result
from .server_process import running_server, stream_completion

UNKNOWN_TOKEN = -1
"""A server tells its text and how many tokens that took, but not their ids."""


@dataclass(frozen=True)
class RivalCommand:
    """The value of `--rival`: a name for the tables, and the command that starts the server."""

    name: str
    words: list[str]

    @classmethod
    def parse(cls, text: str) -> "RivalCommand":
        name, _, command = text.partition("=")
        words = shlex.split(command)
        if not name or not words:
            raise ValueError(f'--rival takes NAME=COMMAND, as in "Q4_0=llama-server -m model.gguf", not {text!r}.')
        if shutil.which(words[0]) is None:
            raise FileNotFoundError(f"--rival {name}: there is no program {words[0]}. Check the path.")
        return cls(name, words)


class RivalServer:
    """A running server that answers cases. It gets our token ids, our threads, and no cut-off that we don't apply."""

    def __init__(self, command: RivalCommand, context_size: int, threads: int, endless: bool) -> None:
        self.endless = endless
        self._process = ExitStack()
        words = [*command.words, "--threads", str(threads), "--ctx-size", str(context_size), "--parallel", "1"]
        self.port = self._process.enter_context(running_server(words))

    def __call__(self, case: Case) -> Result:
        if len(case.prompts) > 1 or case.schema is not None:
            raise ValueError("--rival takes one prompt at a time, and no schema.")
        request = {
            "prompt": case.prompts[0],
            "max_tokens": case.max_new_tokens,
            "ignore_eos": self.endless,
            "cache_prompt": False,
            "temperature": 0,
            "top_k": 0,
            "top_p": 1,
            "min_p": 0,
            **case.sampling,
        }
        result = Result()
        text = ""
        for chunk in stream_completion(self.port, request):
            result.saw_token()
            text += "".join(choice["text"] for choice in chunk.get("choices", ()))
        result.end()
        result.text = text
        result.tokens = [[UNKNOWN_TOKEN] * chunk["usage"]["completion_tokens"]]
        return result

    def close(self) -> None:
        self._process.close()
