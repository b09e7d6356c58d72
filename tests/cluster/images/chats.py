import base64

from cluster.config.tenants import TenantSettings
from cluster.protocol import BODIES
from cluster.requests.preprocessing import make_choices
from cluster.requests.request import GenerationRequest
from cluster.tenants.records import Tenant

CHAT = "/v1/chat/completions"


def b64(data):
    return base64.b64encode(data).decode()


def url(data):
    return data if isinstance(data, str) else f"data:image/png;base64,{b64(data)}"


def image(data):
    return {"type": "image_url", "image_url": {"url": url(data)}}


def user(*parts, role="user"):
    """Each is a text, an image's bytes or a part."""
    kinds = {str: lambda text: {"type": "text", "text": text}, bytes: image, dict: dict}
    return {"role": role, "content": [kinds[type(part)](part) for part in parts]}


def request_of(*messages, terms=None, **fields):
    body = BODIES[CHAT].read({"messages": list(messages), **fields})
    return GenerationRequest.of(body, Tenant("acme", "1", TenantSettings(**terms or {})), "")


def asked(model, *messages, **fields):
    return make_choices(request_of(*messages, **fields), model)[0].engine_request
