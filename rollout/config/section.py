"""What every section of a config shares: strict types, and refusals that name the key and its limit."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, get_type_hints

import numpy as np
from pydantic import (
    ConfigDict,
    Field,
    GetPydanticSchema,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from rollout.errors import RolloutError

PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
_TYPE_NAMES = {
    "boolean": "true or false",
    "integer": "an integer",
    "number": "a number",
    "string": "text",
    "object": "a mapping of names to values",
    "null": "null",
}


def one_of(*choices: object) -> GetPydanticSchema:
    """In place of a Literal type, which OmegaConf cannot read."""
    return GetPydanticSchema(lambda _, handler: handler(Literal[choices]))


class Section:
    """The base of a pydantic dataclass whose fields are config keys."""

    __pydantic_config__ = ConfigDict(
        strict=True, allow_inf_nan=False, extra="forbid", validate_default=True, defer_build=True
    )
    prefix: ClassVar[str] = ""
    """Of its keys, such as "trainer."."""

    @field_validator("*", mode="wrap")
    @classmethod
    def _check(cls, value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        try:
            return validate(plain(value))
        except ValidationError:
            kind = get_type_hints(cls, include_extras=True)[str(info.field_name)]
            expected = _in_words(TypeAdapter(kind).json_schema())
            raise RolloutError(f"{cls.prefix}{info.field_name} must be {expected}, not {value!r}.") from None


def plain(value: Any) -> Any:
    """A copy in JSON's types, in which a run's settings are stored."""
    if isinstance(value, Mapping):
        return {name: plain(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _in_words(schema: Mapping[str, Any]) -> str:
    """Says what a JSON schema allows."""
    if "anyOf" in schema:
        return ", or ".join(map(_in_words, schema["anyOf"]))
    if "enum" in schema:
        return "one of " + ", ".join("null" if choice is None else str(choice) for choice in schema["enum"])
    if "items" in schema:
        return f"a list in which each item is {_in_words(schema['items'])}"
    name = schema.get("title") or _TYPE_NAMES[schema["type"]]
    if "maximum" in schema:
        return f"{name} from {schema['minimum']} to {schema['maximum']}"
    return f"{name} of at least {schema['minimum']}" if "minimum" in schema else name
