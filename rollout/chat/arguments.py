"""Gives a call's arguments the types that its tool's schema declares, as models often quote a number."""

import json
import math
import reprlib
from collections.abc import Mapping
from typing import Any

from rollout.chat.calls import JSON_TYPES, BrokenCall, Schemas, ToolCall, parameters_of, readings, types_of


def with_declared_types(call: ToolCall | BrokenCall, tools: Schemas) -> ToolCall | BrokenCall:
    if isinstance(call, BrokenCall):
        return call
    parameters = parameters_of(call.name, tools)
    try:
        return ToolCall(call.name, _converted(call.arguments, parameters, parameters, ""), call.id)
    except ValueError as error:
        return BrokenCall(str(error), call.name, call.id)


def _converted(value: Any, schema: Any, root: Any, place: str) -> Any:
    if not isinstance(schema, Mapping):
        return value
    value = _of_type(value, types_of(schema, root), place)
    if value is not None and value not in schema.get("enum", [value]):
        raise ValueError(f"{place} must be one of {json.dumps(schema['enum'])}, not {reprlib.repr(value)}")
    if isinstance(value, dict):
        named, others = schema.get("properties", {}), schema.get("additionalProperties")
        return {
            key: _converted(item, named.get(key, others), root, f"{place}.{key[:100]}".lstrip("."))
            for key, item in value.items()
        }
    if isinstance(value, list):
        by_place = dict(enumerate(schema.get("prefixItems", [])))
        return [
            _converted(item, by_place.get(index, schema.get("items")), root, f"{place}[{index}]")
            for index, item in enumerate(value)
        ]
    return value


def _of_type(value: Any, types: set[str], place: str) -> Any:
    if not types:
        return value
    # transformers writes "object" for any hint that it does not know, such as a bare `list`.
    allowed = types | {"array"} if "object" in types else types
    for reading in [value, *(readings(value) if isinstance(value, str) else ())]:
        if allowed & JSON_TYPES.get(type(reading), {"string"}):
            return reading
        if "integer" in allowed and isinstance(reading, float) and reading.is_integer():
            return int(reading)
    if "string" in allowed and (type(value) is int or (type(value) is float and math.isfinite(value))):
        return str(value)
    raise ValueError(f"{place} must be of type {' or '.join(sorted(types))}, not {reprlib.repr(value)}")
