"""What a request may hold. A field that would change the answer is served, or else refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator

Text = Annotated[str, Field(min_length=1)]  # which also refuses half a surrogate pair
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=1, lt=2**31)]


class StreamOptions(BaseModel):
    include_usage: bool = False


class Request(BaseModel):
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    n: Literal[1] | None = None
    best_of: Literal[1] | None = None
    frequency_penalty: Any = None
    presence_penalty: Any = None
    logit_bias: Any = None
    logprobs: Any = None
    echo: Any = None
    suffix: Any = None
    tools: Any = None
    functions: Any = None
    response_format: Any = None

    @field_validator(
        *("frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "echo", "suffix"),
        *("tools", "functions", "response_format"),
    )
    @classmethod
    def _unsupported(cls, value: Any) -> None:
        if value and value != {"type": "text"}:
            raise ValueError("this server does not support it")


class Part(BaseModel):
    type: Literal["text"]
    text: Annotated[str, Field(min_length=0)]


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, Field(min_length=0)] | list[Part]

    def plain(self) -> dict[str, str]:
        content = self.content
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None


class CompletionRequest(Request):
    prompt: Text | Annotated[list[Text], Field(min_length=1, max_length=1)]
    max_tokens: Count | None = 16
