"""What the protocols' request bodies share: how they are checked, and the fields that they all have.

A body's parameter is read, or passes as a hint that can't change the answer, or is refused by name. Inside a message or
a tool, unknown fields pass, since clients send back all that another server gave them.
"""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ....engine.structure.matchers import brief
from ..errors import ApiError
from ..request import Function, Sampling
from .base import Json

_SMALLEST_TOP_P = 1e-9  # The protocols allow 0, which keeps only the best token. So does this.
_AS_MANY_AS_FIT = -1


def as_list(value: Any) -> Any:
    """One string, or one list of token ids, stands for a list of one."""
    is_token_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if isinstance(value, str) or is_token_ids else value


def refused(cure: str) -> AfterValidator:
    """The check of a field that would change the answer unless it is empty."""

    def check(value: Any) -> Any:
        if value:
            raise ValueError(cure)
        return value

    return AfterValidator(check)


def _as_integer_if_whole(value: Any) -> Any:
    """JSON has one kind of number, so 40.0 counts as 40."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _read_length(count: int) -> int | None:
    if count == _AS_MANY_AS_FIT:
        return None
    if count < 1:
        raise ValueError("it must be at least 1, or -1 for as many tokens as fit")
    return count


Length = Annotated[int, AfterValidator(_read_length)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Name = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]  # MCP clients put a server's name before a colon or a slash.
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Bias = Annotated[float, Field(ge=-100, le=100)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
Stops = Annotated[list[StopString], Field(max_length=16), BeforeValidator(as_list)]
Unsupported = Annotated[Any, refused("it would change the answer, and is not supported. Leave it out")]
MAX_TOOLS = 128


class Object(BaseModel):
    """A JSON object of a request. A null counts as left out, and so does any of the class's `hints`."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    hints: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        kept = {name: value for name, value in fields.items() if value is not None and name not in cls.hints}
        return {name: _as_integer_if_whole(value) for name, value in kept.items()}


class SamplingFields(Object, extra="forbid"):
    """Clients pass these on to local servers in every protocol, whichever of them the protocol itself has."""

    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Fraction | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    # These two are llama.cpp's and Ollama's. LiteLLM sends a frequency penalty of 0 as the first, and means none.
    repeat_penalty: Annotated[RepetitionPenalty, BeforeValidator(lambda value: 1 if value == 0 else value)] | None = (
        None
    )
    repeat_last_n: Annotated[int, Field(ge=-1)] = -1
    logit_bias: dict[TokenKey, Bias] = {}

    def sampling_fields(self) -> dict[str, Any]:
        """The fields of a `Request` that these parameters give."""
        if len({self.repetition_penalty, self.repeat_penalty} - {None}) > 1:
            raise ApiError("repeat_penalty and repetition_penalty are one option. Give only one.", "repeat_penalty")
        sampling = Sampling(
            temperature=self.temperature,
            top_p=None if self.top_p is None else max(self.top_p, _SMALLEST_TOP_P),
            top_k=None if self.top_k is None else max(self.top_k, 0),  # Both -1 and 0 turn it off.
            min_p=self.min_p,
            typical_p=self.typical_p,
            repetition_penalty=self.repetition_penalty or self.repeat_penalty,
            repetition_window=None if self.repeat_last_n == -1 else self.repeat_last_n,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()} or None,
        )
        return {"sampling": sampling, "seed": None if self.seed == -1 else self.seed}  # llama.cpp's -1 is any seed.


class ScopeFields(Object, extra="forbid"):
    """With the API key, these say which requests may share cached prefixes."""

    user: str | None = None
    safety_identifier: str | None = None
    cache_salt: str | None = None

    def user_ids(self) -> dict[str, str]:
        return self.model_dump(include=set(ScopeFields.model_fields), exclude_none=True)


class FunctionFields(Object):
    """A tool as OpenAI's and Ollama's protocols describe it."""

    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_schema_place(cls, function: Any) -> Any:
        if isinstance(function, dict) and not function.get("parameters"):
            refuse_misplaced_schema(function, "the function's parameters")
        return function

    def translate(self) -> Function:
        return Function(self.name, self.description, self.parameters, self.strict)


def refuse_misplaced_schema(tool: Json, place: str) -> None:
    """A schema under another name than the protocol's would leave the function without arguments."""
    for name, value in tool.items():
        is_schema = isinstance(value, dict) and (name == "properties" or value.get("properties"))
        if is_schema and name != "output_schema":
            raise ValueError(f"{name} is not read. Give the schema of the arguments as {place}")


class Thinking(Object):
    """A chat template knows only whether to think, so there is no budget but max_tokens."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"]

    @property
    def is_on(self) -> bool:
        return self.type != "disabled"


Body = TypeVar("Body", bound=Object)


def validate(kind: type[Body], body: Json) -> Body:
    """Check a body against its class, and name the first parameter at fault."""
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False)
        param = faults[0]["loc"][0]
        # Each member of a union reports a fault. That of the member that got furthest says the most.
        fault = max((fault for fault in faults if fault["loc"][0] == param), key=lambda fault: len(fault["loc"]))
        path = brief(".".join(str(step) for step in fault["loc"] if "[" not in str(step)))
        if fault["type"] == "extra_forbidden":
            message = f"{path} is not supported. Leave it out."
            raise ApiError(message, brief(str(param)), code="unsupported_parameter") from error
        raise ApiError(f"{path}: {fault['msg'].removeprefix('Value error, ')}.", brief(str(param))) from error
