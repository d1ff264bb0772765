"""Plain Python functions as tools: their schemas, and calls to them with checked arguments."""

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

_SECTION = re.compile(r"^(?:Args|Returns|Raises):$", re.MULTILINE)


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, function.__name__
        manual = inspect.getdoc(function) or ""
        self._summary = " ".join(_SECTION.split(manual)[0].split())
        if not self._summary:
            raise SettingsError(f"The tool {self.name} needs a docstring for the model to read.")
        if inspect.iscoroutinefunction(function):
            raise SettingsError(f"The tool {self.name} is async. Wrap it in asyncio.run.")
        self._arguments = _model_of(function, manual)

    @property
    def schema(self) -> dict[str, Any]:
        """As OpenAI's API and chat templates take it."""
        parameters = self._arguments.model_json_schema(schema_generator=_Untitled)
        del parameters["title"], parameters["additionalProperties"]
        function = {"name": self.name, "description": self._summary, "parameters": parameters}
        return {"type": "function", "function": function}

    def bind(self, arguments: Any) -> dict[str, Any]:
        checked = self._arguments.model_validate(arguments)
        fields = self._arguments.model_fields
        return {str(fields[name].alias): value for name, value in checked}


def _model_of(function: Callable[..., Any], manual: str) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for name, each in inspect.signature(function, eval_str=True).parameters.items():
        if each.annotation is each.empty or each.kind not in _BY_NAME:
            raise SettingsError(f"The tool {function.__name__} needs '{name}' named and typed.")
        line = re.search(rf"^( +){name}(?: \(.*?\))?: *(.+(?:\n\1 +.+)*)", manual, re.MULTILINE)
        default = ... if each.default is each.empty else each.default
        described: dict[str, Any] = {"description": " ".join(line[2].split())} if line else {}
        # By alias, since pydantic reserves names such as `schema`.
        fields[f"argument_{name}"] = each.annotation, Field(default, alias=name, **described)
    return create_model(function.__name__, __config__=ConfigDict(extra="forbid"), **fields)


_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Toolbox:
    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self._tools: dict[str, Tool] = {}
        for tool in map(Tool, functions):
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise SettingsError(f"Two tools are called {tool.name}.")

    @property
    def schemas(self) -> tuple[dict[str, Any], ...]:
        return tuple(tool.schema for tool in self._tools.values())

    def call(self, call: ToolCall) -> tuple[Step, bool]:
        """What came of the call, and whether it was a proper one. The model reads its mistakes."""
        if (tool := self._tools.get(call.name)) is None:
            advice = suggest(call.name, [*self._tools]) if self._tools else ""
            return Step(Observation(f"Error: there is no tool '{call.name}'. {advice}")), False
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
