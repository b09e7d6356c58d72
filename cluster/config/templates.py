"""The values of `chat_template` and `tool_format`."""

import re
from pathlib import Path
from typing import Annotated

from jinja2 import Environment, TemplateSyntaxError
from pydantic import AfterValidator, Field

from cluster.text.formats import FORMATS
from cluster.validation import Name

SHIPPED = Path(__file__).parents[2] / "configs"
_GENERATION = r"{%[-+ ]*(end)?generation[-+ ]*%}"  # transformers' own tags
_JINJA = "{[{%]"


def _known_format(name: str) -> str:
    if name != "auto" and name not in FORMATS:
        raise ValueError(f"should be auto or one of {', '.join(FORMATS)}")
    return name


def read_template(template: str) -> str:
    """A template itself, its file, or the name of one that comes with Warmfront."""
    if re.search(_JINJA, template):
        return template
    try:
        path = Path(template).expanduser()
        shipped = SHIPPED / template.removeprefix("configs/")
        return (shipped if shipped.is_file() and not path.exists() else path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ValueError(f"should be a Jinja template, or its file in UTF-8: {error}") from None


def _parses(template: str) -> str:
    try:
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(re.sub(_GENERATION, "", template))
    except TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno} of the template: {error.message}") from None
    return template


def _is_text(template: str) -> str:
    if not re.search(_JINJA, template):
        raise ValueError("should be the text of a Jinja template")
    return _parses(template)


ToolFormat = Annotated[str, AfterValidator(_known_format)]
TemplateOrFile = Annotated[Name, AfterValidator(read_template), AfterValidator(_parses)]
TemplateText = Annotated[Name, Field(max_length=2**18), AfterValidator(_is_text)]
