"""Turns Python functions into tools: builds their schemas, and validates and runs calls."""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from trimtab.chat.arguments import describe_problems, describe_unknown_tool
from trimtab.envs.contract import Observation, Step
from trimtab.episodes import ToolCall
from trimtab.errors import SettingsError
from trimtab.images import is_picture

_DOCSTRING_SECTION = re.compile(r"^(?:Args|Returns|Raises):$", re.MULTILINE)
_NAME = re.compile(r"[\w.-]+")
_KEYWORD_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class _SchemaWithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    """Wraps one callable, whose signature and docstring give the tool's schema."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise SettingsError(f"A tool must be a function, and one is {function!r:.80}.")
        self.function = function
        self.name, docstring, body = _describe(function)
        if not _NAME.fullmatch(self.name):
            raise SettingsError(f"The tool {self.name} needs a name and a docstring. Use def.")
        summary = " ".join(_DOCSTRING_SECTION.split(docstring)[0].split())
        if not summary:
            raise SettingsError(f"The tool {self.name} needs a docstring for the model to read.")
        if inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body):
            raise SettingsError(f"The tool {self.name} is async. Wrap it in asyncio.run.")
        try:
            self._arguments = _arguments_model(self.name, function, docstring)
            parameters = self._arguments.model_json_schema(schema_generator=_SchemaWithoutTitles)
        except (NameError, PydanticUserError) as error:
            cause = str(error).split(". ")[0].splitlines()[0]
            raise SettingsError(
                f"The tool {self.name} needs argument types that JSON can hold: {cause}."
            ) from error
        del parameters["title"], parameters["additionalProperties"]
        described = {"name": self.name, "description": summary, "parameters": parameters}
        self.schema = {"type": "function", "function": described}
        """The tool's schema, in the format of OpenAI's API and of chat templates."""

    def bind(self, arguments: Any) -> dict[str, Any]:
        """Validates a call's arguments, and returns them as keyword arguments for the function."""
        checked = self._arguments.model_validate(arguments)
        fields = self._arguments.model_fields
        return {str(fields[name].alias): value for name, value in checked}


def _describe(function: Any) -> tuple[str, str, Any]:
    """Returns the name and docstring of a function, partial or callable object, and what runs."""
    if isinstance(function, partial):
        name, docstring, body = _describe(function.func)
        own = vars(function)  # A partial has these only if they were set on it.
        return own.get("__name__", name), inspect.cleandoc(own.get("__doc__") or docstring), body
    if hasattr(function, "__name__"):
        return function.__name__, inspect.getdoc(function) or "", function
    body = function.__call__
    return type(function).__name__, inspect.cleandoc(body.__doc__ or function.__doc__ or ""), body


def _arguments_model(tool: str, function: Callable[..., Any], docstring: str) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    # The model must not see or replace what a partial has fixed.
    fixed = function.keywords if isinstance(function, partial) else {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        if name in fixed:
            continue
        annotation, default = parameter.annotation, parameter.default
        if annotation is parameter.empty or parameter.kind not in _KEYWORD_KINDS:
            raise SettingsError(f"The tool {tool} needs '{name}' to be a typed keyword argument.")
        if isinstance(default, FieldInfo):
            annotation, default = Annotated[annotation, default], parameter.empty
        given: dict[str, Any] = {} if default is parameter.empty else {"default": default}
        line = re.search(rf"^( +){name}(?: \(.*?\))?: *(.+(?:\n\1 +.+)*)", docstring, re.MULTILINE)
        given |= {"description": " ".join(line[2].split())} if line else {}
        # Use an alias, because pydantic reserves field names such as `schema`.
        fields[f"argument_{name}"] = annotation, Field(alias=name, **given)
    return create_model(tool, __config__=ConfigDict(extra="forbid"), **fields)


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

    def call(self, call: ToolCall) -> tuple[Step, str]:
        """Runs a tool call, and returns its Step and why the call is invalid, if it is.

        For an unknown tool or invalid arguments, the observation tells the model what was wrong.
        """
        if (tool := self._tools.get(call.name)) is None:
            return refuse_call(describe_unknown_tool(call.name, [*self._tools]))
        try:
            arguments = tool.bind(call.arguments)
        except ValidationError as error:
            problems = [(each["loc"], each["msg"]) for each in error.errors()]
            return refuse_call(describe_problems(call.name, problems))
        result = tool.function(**arguments)
        if inspect.iscoroutine(result):
            result.close()
            raise SettingsError(f"The tool {call.name} is async. Wrap it in asyncio.run.")
        if isinstance(result, Step):
            return result, ""
        if isinstance(result, Observation):
            return Step(result), ""
        if is_picture(result):
            return Step(Observation("", images=[result])), ""
        if not isinstance(result, str):
            result = json.dumps(to_jsonable_python(result, fallback=str), ensure_ascii=False)
        return Step(Observation(result)), ""


def refuse_call(reason: str) -> tuple[Step, str]:
    """Returns what `Toolbox.call` does for a call that is not run."""
    return Step(Observation(f"Error: {reason}")), reason
