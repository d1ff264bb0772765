"""Converts and checks the arguments of a tool call by the tool's JSON schema."""

import ast
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

from pydantic import FiniteFloat, TypeAdapter

from trimtab.episodes import ToolCall
from trimtab.utils.settings import suggest

Tools = Sequence[dict[str, Any]]
"""Tool schemas, in the format of OpenAI's API and of chat templates."""

Schema = dict[str, Any]

_SCALARS: dict[str, TypeAdapter[Any]] = {
    "integer": TypeAdapter(int),
    "number": TypeAdapter(FiniteFloat),
    "boolean": TypeAdapter(bool),
}
_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MAX_PROBLEMS, _MAX_PROBLEM_CHARACTERS, _MAX_REFERENCES = 5, 200, 16

logger = logging.getLogger(__name__)


class Unquoted(str):
    """An argument in a syntax without quotes, where only the schema can say whether it is text."""


def load_json(text: str) -> Any:
    """Parses JSON, and raises ValueError for anything that could not be stored again."""
    try:
        parsed = json.loads(text, strict=False)
        # This raises on NaN and on lone surrogates.
        json.dumps(parsed, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return parsed


def convert_call(call: ToolCall, tools: Tools) -> ToolCall:
    """Gives the arguments their schema's types. What cannot be converted stays as it is."""
    schema = _parameters(tools).get(call.name, {})
    try:
        return ToolCall(call.name, _convert(dict(call.arguments), schema, schema))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def check_call(call: ToolCall, tools: Tools) -> str:
    """Returns why none of the tools accepts the call, or an empty string if one does."""
    schemas = _parameters(tools)
    if call.name not in schemas:
        return describe_unknown_tool(call.name, [*schemas])
    problems = _problems(call, json.dumps(schemas[call.name]))
    return describe_problems(call.name, problems) if problems else ""


def describe_unknown_tool(name: str, known: list[str]) -> str:
    """Words the fault of a call to a tool that does not exist."""
    name = name[:_MAX_PROBLEM_CHARACTERS]
    return f"There is no such tool: {name!r}. {suggest(name, known) if known else ''}".strip()


def describe_problems(tool: str, problems: Sequence[tuple[Sequence[Any], str]]) -> str:
    """Words what is wrong with a call. Each problem is a path into the arguments and a message."""
    described = []
    for path, message in problems[:_MAX_PROBLEMS]:
        text = ": ".join(filter(None, [".".join(map(str, path)), message]))
        half = _MAX_PROBLEM_CHARACTERS // 2  # A message may quote a long argument.
        described.append(text if len(text) <= 2 * half else f"{text[:half]} … {text[-half:]}")
    return f"The arguments do not fit {tool}: {'; '.join(described)}."


def _parameters(tools: Tools) -> dict[str, Schema]:
    functions = (tool.get("function", tool) for tool in tools)
    return {each.get("name", ""): each.get("parameters") or {} for each in functions}


def _problems(call: ToolCall, schema: str) -> list[tuple[Sequence[Any], str]]:
    from referencing.exceptions import Unresolvable

    if validator := _validator(call.name, schema):
        try:
            errors = islice(validator.iter_errors(dict(call.arguments)), _MAX_PROBLEMS)
            return [(error.absolute_path, error.message) for error in errors]
        except Unresolvable as error:
            _warn_unchecked(call.name, str(error))
        except RecursionError:
            return [((), "they are nested too deeply")]
    return []


@lru_cache(maxsize=1024)
def _validator(tool: str, as_json: str) -> Any:
    # These imports are slow, and environment workers never need them.
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry

    schema = json.loads(as_json)
    kind = Draft202012Validator
    try:
        kind = validator_for(schema, kind) if isinstance(schema, dict) else kind
        kind.check_schema(schema)
    except SchemaError as error:
        _warn_unchecked(tool, error.message)
        return None
    return kind(schema, registry=Registry())  # The default registry would download a `$ref`.


@lru_cache(maxsize=1024)
def _warn_unchecked(tool: str, cause: str) -> None:
    """Warns once. A faulty schema is not the model's fault, so its calls count as valid."""
    logger.warning("The arguments of %s are not checked, as its schema is faulty: %s", tool, cause)


def _convert(value: Any, schema: Any, root: Schema) -> Any:
    choices = _choices(schema, root, _MAX_REFERENCES)
    types = [name for choice in choices for name in _types(choice)]
    value = _convert_type(value, types)
    if isinstance(value, list):
        items = {"anyOf": [choice.get("items") for choice in choices]}
        return [_convert(each, items, root) for each in value]
    if isinstance(value, dict):
        return {
            key: _convert(each, {"anyOf": [_property(choice, key) for choice in choices]}, root)
            for key, each in value.items()
        }
    return value


def _convert_type(value: Any, types: list[str]) -> Any:
    if isinstance(value, Unquoted):
        value = str(value)
        if "null" in types and value.strip() in ("null", "None"):
            return None
        if not types and value.startswith(("[", "{")):
            types = ["array", "object"]
    own = _TYPE_NAMES.get(type(value))
    if own in types or (own == "integer" and "number" in types):
        return value
    for name in types:
        with suppress(ValueError):
            if name in _SCALARS:
                return _SCALARS[name].validate_python(value.strip() if own == "string" else value)
            if name == "null":
                continue  # In a syntax with quotes, "null" is text.
            if own == "string" and _TYPE_NAMES[type(parsed := _load_literal(value))] == name:
                return parsed
    return value


def _load_literal(text: str) -> Any:
    """Parses JSON, or a list or dict as Python prints it, which some templates do."""
    with suppress(ValueError):
        return load_json(text)
    try:
        return load_json(json.dumps(ast.literal_eval(text.strip())))
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(text) from error


def _choices(schema: Any, root: Schema, references_left: int) -> list[Schema]:
    """Returns the schema, and all that it refers to or is a union of."""
    if not isinstance(schema, dict):
        return []
    choices = [schema]
    for key in ("anyOf", "oneOf", "allOf"):
        for part in schema[key] if isinstance(schema.get(key), list) else ():
            choices += _choices(part, root, references_left)
    if references_left and str(schema.get("$ref")).startswith("#"):
        target: Any = root
        for key in schema["$ref"].split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        choices += _choices(target, root, references_left - 1)
    return choices


def _types(schema: Schema) -> list[str]:
    declared = schema.get("type")
    if isinstance(declared, str | list):
        return [declared] if isinstance(declared, str) else list(map(str, declared))
    allowed = [schema["const"]] if "const" in schema else schema.get("enum")
    return [_TYPE_NAMES[type(each)] for each in allowed] if isinstance(allowed, list) else []


def _property(schema: Schema, key: str) -> Any:
    properties = schema.get("properties")
    named = properties.get(key) if isinstance(properties, dict) else None
    return named or schema.get("additionalProperties")
