"""A workflow as the config writes it. A step depends on the names that it uses."""

from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter
from pkgutil import resolve_name
from string import Template
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from cluster.protocol.options import Options
from cluster.validation import Listed, Model, Name, Text, field_error, suggest

ITEM = "item"
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
WorkflowName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$")]


def _template(text: str) -> str:
    if not Template(text).is_valid():
        raise ValueError("has a $ that starts no name; write $$ for the sign itself")
    return text


TemplateText = Annotated[Text, AfterValidator(_template)]


class StepOptions(Options):
    constants: dict[Variable, JsonValue] = Field(default_factory=dict)
    n: Literal[1] = 1


class Turn(Model):
    role: Literal["system", "user", "assistant"]
    content: TemplateText


class Step(Model):
    prompt: TemplateText | None = None
    messages: Annotated[list[Turn], Field(min_length=1)] | None = None
    function: Name | None = None
    needs: Annotated[list[Variable], Listed] = Field(default_factory=list)  # a function's arguments
    for_each: Variable | None = None
    config: Name | None = None

    @property
    def quotes(self) -> set[str]:
        texts = [self.prompt or "", *(turn.content for turn in self.messages or ())]
        return {name for text in texts for name in Template(text).get_identifiers()}

    @property
    def uses(self) -> set[str]:
        return self.quotes | {*self.needs, *([self.for_each] if self.for_each else [])}

    def load(self) -> Callable[..., Any]:
        try:
            function: Callable[..., Any] = resolve_name(self.function or "")
        except Exception as error:
            raise field_error("function", f"can't load {self.function!r}: {error!r}") from None
        if not callable(function):
            raise field_error("function", f"{self.function!r} can't be called")
        return function

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if sum(each is not None for each in (self.prompt, self.messages, self.function)) != 1:
            raise ValueError("should have exactly one of prompt, messages and function")
        if self.function:
            self.load()
        return self


class Workflow(Model):
    inputs: Annotated[list[Variable], Listed] = Field(default_factory=list)
    configs: dict[Name, StepOptions] = Field(default_factory=dict)
    steps: Annotated[dict[Variable, Step], Field(min_length=1)]

    def config_of(self, step: Step) -> StepOptions:
        return self.configs[step.config] if step.config else StepOptions()

    @model_validator(mode="after")
    def _is_a_graph(self) -> Self:
        for name, step in self.steps.items():
            if step.config and step.config not in self.configs:
                problem = f"no config {step.config!r}" + suggest(step.config, self.configs)
                raise field_error(f"steps.{name}.config", problem)
            known = [*self.inputs, *self.steps, *self.config_of(step).constants]
            known += [ITEM] if step.for_each else []
            if twice := [each for each in known if known.count(each) > 1]:
                raise field_error(f"steps.{name}", f"the name {twice[0]!r} has two meanings")
            if step.for_each == ITEM:
                raise field_error(f"steps.{name}.for_each", "should name a list")
            if unknown := sorted(step.uses - {*known}):
                problem = f"unknown name {unknown[0]!r}" + suggest(unknown[0], known)
                raise field_error(f"steps.{name}", problem)
        try:
            TopologicalSorter({name: step.uses for name, step in self.steps.items()}).prepare()
        except CycleError as error:
            cycle = error.args[1]
            raise field_error(f"steps.{cycle[0]}", f"a cycle: {' -> '.join(cycle)}") from None
        return self
