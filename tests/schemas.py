"""JSON schemas as pydantic and the OpenAI SDK write them."""

import datetime
import enum
import uuid
from typing import Annotated, Literal

import openai
from openai.types.chat import ChatCompletionMessageFunctionToolCall
from openai.types.shared import ErrorObject, Reasoning
from pydantic import BaseModel, ConfigDict, Field

Short = Annotated[str, Field(max_length=6)]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(Closed):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=1, le=9)]


class Dog(Closed):
    kind: Literal["dog"]
    colour: Colour
    name: Short | None = None


class Owner(Closed):
    pets: Annotated[
        list[Annotated[Cat | Dog, Field(discriminator="kind")]], Field(min_length=1, max_length=2)
    ]
    is_insured: bool


class Ticket(Closed):
    id: uuid.UUID
    day: datetime.date
    code: Annotated[str, Field(pattern=r"^[A-Z]{2}-[0-9]{3}$")]
    seat: tuple[Annotated[int, Field(gt=0, lt=40, multiple_of=3)], Literal["A", "B"]]


class Tree(Closed):
    left: "Tree | None"


def strict(model):
    return openai.pydantic_function_tool(model)["function"]["parameters"]


SCHEMAS = [
    *(model.model_json_schema() for model in (Owner, Ticket, Tree, Dog)),
    *map(strict, (Owner, Dog, Tree)),
    *(model.model_json_schema() for model in (ChatCompletionMessageFunctionToolCall, ErrorObject, Reasoning)),
]
