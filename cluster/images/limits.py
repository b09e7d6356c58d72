"""The config's `images` section."""

import re
from typing import Annotated

from pydantic import AfterValidator, ByteSize, Field

from cluster.validation import Duration, Integer, Listed, Model, Positive

_PILLOWS_PIXELS = 89_478_485  # Past these, it takes a file for an attack.
_Size = Annotated[ByteSize, Field(ge=1, le=1 << 30, validate_default=True)]


def _host(host: str) -> str:
    if not re.fullmatch(r"([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d{1,5})?", host := host.lower()):
        raise ValueError("should be like images.example.com or images.example.com:8443")
    return host


class ImageLimits(Model):
    max_count: Annotated[Integer, Field(ge=0)] = 32  # in a request
    max_bytes: _Size = ByteSize(10 << 20)
    max_total_bytes: _Size = ByteSize(32 << 20)
    max_pixels: Annotated[Positive, Field(le=_PILLOWS_PIXELS)] = 2**25  # An 8K screen fits.
    allowed_hosts: Annotated[list[Annotated[str, AfterValidator(_host)]], Listed] = Field(
        default_factory=list
    )
    fetch_timeout: Annotated[Duration, Field(gt=0, le=600)] = 10.0
