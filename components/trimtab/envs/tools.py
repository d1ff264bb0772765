"""Turns Python functions into tools: builds their schemas, and validates and runs calls."""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from trimtab.envs.contract import Observation, Step
from trimtab.episodes import ToolCall
from trimtab.errors import SettingsError
from trimtab.utils.settings import suggest

_DOCSTRING_SECTION = re.compile(r"^(?:Args|Returns|Raises):$", re.MULTILINE)
_KEYWORD_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class _SchemaWithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    """Wraps one function, whose signature and docstring give the tool's schema."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, function.__name__
        docstring = inspect.getdoc(function) or ""
        self._summary = " ".join(_DOCSTRING_SECTION.split(docstring)[0].split())
        if not self._summary:
            raise SettingsError(f"The tool {self.name} needs a docstring for the model to read.")
        if inspect.iscoroutinefunction(function):
            raise SettingsError(f"The tool {self.name} is async. Wrap it in asyncio.run.")
        self._arguments = _arguments_model(function, docstring)

    @property
    def schema(self) -> dict[str, Any]:
        """The tool's schema, in the format of OpenAI's API and of chat templates."""
        parameters = self._arguments.model_json_schema(schema_generator=_SchemaWithoutTitles)
        del parameters["title"], parameters["additionalProperties"]
        function = {"name": self.name, "description": self._summary, "parameters": parameters}
        return {"type": "function", "function": function}

    def bind(self, arguments: Any) -> dict[str, Any]:
        """Validates a call's arguments, and returns them as keyword arguments for the function."""
        checked = self._arguments.model_validate(arguments)
        fields = self._arguments.model_fields
        return {str(fields[name].alias): value for name, value in checked}


def _arguments_model(function: Callable[..., Any], docstring: str) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if parameter.annotation is parameter.empty or parameter.kind not in _KEYWORD_KINDS:
            raise SettingsError(
                f"The tool {function.__name__} needs '{name}' to be a typed keyword argument."
            )
        line = re.search(rf"^( +){name}(?: \(.*?\))?: *(.+(?:\n\1 +.+)*)", docstring, re.MULTILINE)
        default = ... if parameter.default is parameter.empty else parameter.default
        described: dict[str, Any] = {"description": " ".join(line[2].split())} if line else {}
        # Use an alias, because pydantic reserves field names such as `schema`.
        fields[f"argument_{name}"] = parameter.annotation, Field(default, alias=name, **described)
    return create_model(function.__name__, __config__=ConfigDict(extra="forbid"), **fields)


class Toolbox:
    """Holds an environment's tools, and dispatches calls to them by name."""

    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self._tools: dict[str, Tool] = {}
        for tool in map(Tool, functions):
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise SettingsError(f"Two tools are called {tool.name}.")

    @property
    def schemas(self) -> tuple[dict[str, Any], ...]:
        return tuple(tool.schema for tool in self._tools.values())

    def call(self, call: ToolCall) -> tuple[Step, bool]:
        """Runs a tool call, and returns its Step and whether the call was valid.

        For an unknown tool or invalid arguments, the observation tells the model what was wrong.
        """
        if (tool := self._tools.get(call.name)) is None:
            hint = suggest(call.name, [*self._tools]) if self._tools else ""
            return Step(Observation(f"Error: there is no tool '{call.name}'. {hint}")), False
        try:
            arguments = tool.bind(call.arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return Step(Observation(f"Error: {'; '.join(problems)}")), False
        result = tool.function(**arguments)
        if isinstance(result, Step):
            return result, True
        if not isinstance(result, str):
            result = json.dumps(to_jsonable_python(result, fallback=str), ensure_ascii=False)
        return Step(Observation(result)), True
