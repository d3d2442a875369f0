"""Each protocol's real client, on the test's own server. All take a `Question`, and give an `Answer`.

There is no TLS here, and `verify=False` spares each client the time to load certificates.
"""

import base64
import json
from dataclasses import dataclass, field

import pytest
from servers import openai

anthropic, ollama = map(pytest.importorskip, ("anthropic", "ollama"))

REFUSALS = (openai.APIError, anthropic.APIError, ollama.ResponseError)


@dataclass
class Question:
    text: str = "Why is the sky blue?"
    system: str | None = None
    image: bytes | None = None
    history: list = field(default_factory=list)  # These messages follow the text, in the client's own terms.
    tools: dict = field(default_factory=dict)  # It has each function's name and schema.
    schema: dict | None = None
    thinking: bool | None = None
    max_tokens: int = 12
    user: str | None = None
    sampling: dict = field(default_factory=dict)
    stream: bool = False

    @property
    def base64(self):
        return base64.b64encode(self.image).decode()

    def opening(self, content):
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": content}, *self.history]

    def openai_tools(self):
        functions = [{"name": name, "description": "Does it.", "parameters": self.tools[name]} for name in self.tools]
        return [{"type": "function", "function": function} for function in functions]


@dataclass
class Answer:
    content: str
    reasoning: str
    calls: list
    cut_short: bool
    prompt_tokens: int
    completion_tokens: int
    model: str
    cached_tokens: int | None = field(default=None, compare=False)
    original: object = field(default=None, compare=False)


def without_empty(**fields):
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


class Chat:
    route = "/v1/chat/completions"

    def __init__(self, served, key="none"):
        self.client = served.client.with_options(api_key=key)

    def ask(self, question):
        content = question.text
        if question.image:
            image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{question.base64}"}}
            content = [image, {"type": "text", "text": question.text}]
        body = without_empty(
            model="any",
            messages=question.opening(content),
            tools=question.openai_tools(),
            response_format=question.schema and {"type": "json_schema", "json_schema": {"schema": question.schema}},
            reasoning_effort={True: "high", False: "none"}.get(question.thinking),
            max_tokens=question.max_tokens,
            user=question.user,
            extra_body=question.sampling,
        )
        if question.stream:
            *chunks, last = self.client.chat.completions.create(
                **body, stream=True, stream_options={"include_usage": True}
            )
            parts = [chunk.choices[0].delta for chunk in chunks]
            finish = chunks[-1].choices[0].finish_reason
        else:
            last = self.client.chat.completions.create(**body)
            parts = [last.choices[0].message]
            finish = last.choices[0].finish_reason
        calls = [call.function for part in parts for call in part.tool_calls or ()]
        return Answer(
            "".join(part.content or "" for part in parts),
            "".join(getattr(part, "reasoning_content", "") for part in parts),
            [(call.name, json.loads(call.arguments)) for call in calls],
            finish == "length",
            last.usage.prompt_tokens,
            last.usage.completion_tokens,
            last.model,
            last.usage.prompt_tokens_details.cached_tokens,
            parts[-1],
        )

    def with_results(self, answer, result):
        calls = answer.original.tool_calls
        return [answer.original, *({"role": "tool", "tool_call_id": call.id, "content": result} for call in calls)]


class Responses(Chat):
    route = "/v1/responses"

    def ask(self, question):
        content = [{"type": "input_text", "text": question.text}]
        if question.image:
            content.insert(0, {"type": "input_image", "image_url": f"data:image/png;base64,{question.base64}"})
        body = without_empty(
            model="any",
            instructions=question.system,
            input=[{"role": "user", "content": content}, *question.history],
            tools=[{"type": "function", **tool["function"]} for tool in question.openai_tools()],
            text=question.schema and {"format": {"type": "json_schema", "name": "x", "schema": question.schema}},
            reasoning={True: {"effort": "high"}, False: {"effort": "none"}}.get(question.thinking),
            max_output_tokens=question.max_tokens,
            user=question.user,
            extra_body=question.sampling,
        )
        response = self._streamed(body) if question.stream else self.client.responses.create(**body)
        output = response.output
        return Answer(
            response.output_text,
            "".join(part.text for item in output if item.type == "reasoning" for part in item.content),
            [(item.name, json.loads(item.arguments)) for item in output if item.type == "function_call"],
            response.status == "incomplete",
            response.usage.input_tokens,
            response.usage.output_tokens,
            response.model,
            response.usage.input_tokens_details.cached_tokens,
            response,
        )

    def _streamed(self, body):
        """The client's own accumulator checks the order of the events. Here they must also add up to the response."""
        with self.client.responses.stream(**body) as stream:
            events = list(stream)
        response = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        closed = [event.item.id for event in events if event.type == "response.output_item.done"]
        assert closed == [item.id for item in response.output]
        for item in response.output:
            pieces = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
            assert "".join(pieces) == (item.arguments if item.type == "function_call" else item.content[0].text)
        return response

    def with_results(self, answer, result):
        output = answer.original.output
        ids = [item.call_id for item in output if item.type == "function_call"]
        return [*output, *({"type": "function_call_output", "call_id": id, "output": result} for id in ids)]


class Anthropic:
    route = "/v1/messages"

    def __init__(self, served, key="none"):
        self.client = anthropic.Anthropic(
            base_url=f"http://127.0.0.1:{served.port}",
            api_key=key,
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False, verify=False),
            _strict_response_validation=True,
        )

    def prompt(self, question):
        content = [{"type": "text", "text": question.text}]
        if question.image:
            source = {"type": "base64", "media_type": "image/png", "data": question.base64}
            content.insert(0, {"type": "image", "source": source})
        switches = {True: {"type": "enabled", "budget_tokens": 1024}, False: {"type": "disabled"}}
        return without_empty(
            model="any",
            system=question.system,
            messages=[{"role": "user", "content": content}, *question.history],
            tools=[
                {"name": name, "description": "Does it.", "input_schema": schema}
                for name, schema in question.tools.items()
            ],
            output_config=question.schema and {"format": {"type": "json_schema", "schema": question.schema}},
            thinking=switches.get(question.thinking),
        )

    def ask(self, question):
        body = self.prompt(question) | without_empty(
            max_tokens=question.max_tokens,
            metadata=question.user and {"user_id": question.user},
            extra_body=question.sampling,
        )
        if question.stream:
            with self.client.messages.stream(**body) as stream:
                message = stream.get_final_message()
        else:
            message = self.client.messages.create(**body)
        usage = message.usage
        return Answer(
            "".join(block.text for block in message.content if block.type == "text"),
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            [(block.name, block.input) for block in message.content if block.type == "tool_use"],
            message.stop_reason == "max_tokens",
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.output_tokens,
            message.model,
            usage.cache_read_input_tokens,
            message,
        )

    def with_results(self, answer, result):
        blocks = answer.original.content
        ids = [block.id for block in blocks if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": id, "content": result} for id in ids]
        return [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]


class Ollama:
    route = "/api/chat"

    def __init__(self, served, key="none"):
        headers = {"Authorization": f"Bearer {key}"}
        self.client = ollama.Client(f"http://127.0.0.1:{served.port}", headers=headers, trust_env=False, verify=False)

    def ask(self, question):
        messages = question.opening(question.text)
        if question.image:
            messages[-1]["images"] = [question.image]
        reply = self.client.chat(
            "any",
            messages,
            tools=question.openai_tools(),
            format=question.schema,
            think=question.thinking,
            options={"num_predict": question.max_tokens, **question.sampling},
            stream=question.stream,
            keep_alive="5m",
        )
        lines = list(reply) if question.stream else [reply]
        last = lines[-1]
        assert [line.done for line in lines] == [line is last for line in lines]
        calls = [call.function for line in lines for call in line.message.tool_calls or ()]
        return Answer(
            "".join(line.message.content for line in lines),
            "".join(line.message.thinking or "" for line in lines),
            [(call.name, call.arguments) for call in calls],
            last.done_reason == "length",
            last.prompt_eval_count,
            last.eval_count,
            last.model,
            original=last.message,
        )

    def with_results(self, answer, result):
        return [answer.original, *({"role": "tool", "content": result} for _ in answer.calls)]


CLIENTS = [Chat, Responses, Anthropic, Ollama]
