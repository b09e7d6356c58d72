"""Fetches images from the hosts that the config names."""

import asyncio
import ssl
from contextlib import aclosing
from functools import cache

import httpx

from cluster.errors import RequestError
from cluster.images.files import Allowance, ImagePart
from cluster.images.limits import ImageLimits

MAX_REDIRECTS = 3
_HEADERS = {"accept": "image/png, image/jpeg, image/webp, image/gif", "user-agent": "warmfront"}
_tls = cache(ssl.create_default_context)


async def fetch_all(parts: list[tuple[str, ImagePart]], limits: ImageLimits) -> None:
    """Fill in each part's `fetched`. Each comes with its place in the body."""
    allowance, tls = Allowance(limits), await asyncio.to_thread(_tls)

    async def fetch(param: str, part: ImagePart) -> None:
        try:
            async with asyncio.timeout(limits.fetch_timeout):
                pieces = await _download(transport, part.url, param, limits, allowance)
        except TimeoutError:
            problem = f"the image didn't come in {limits.fetch_timeout:g} s"
            raise RequestError(f"{problem}, which is images.fetch_timeout", param=param) from None
        except (httpx.InvalidURL, UnicodeError):
            raise RequestError("the image's URL is malformed", param=param) from None
        except (httpx.HTTPError, OSError) as error:  # whose text may quote a signed URL
            problem = f"the image can't be fetched: {type(error).__name__}"
            raise RequestError(problem, param=param) from None
        part.fetched = await asyncio.to_thread(b"".join, pieces)

    # Unlike a client, a bare transport has no proxies, netrc or cookies, and logs no URL.
    async with httpx.AsyncHTTPTransport(verify=tls, trust_env=False) as transport:
        try:
            async with asyncio.TaskGroup() as group:
                for param, part in parts:
                    group.create_task(fetch(param, part))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


async def _download(
    transport: httpx.AsyncHTTPTransport,
    address: str,
    param: str,
    limits: ImageLimits,
    allowance: Allowance,
) -> list[bytes]:
    url = httpx.URL(address)
    for redirects in range(MAX_REDIRECTS + 1):
        if problem := _refusal(url, limits):
            subject = "the image's URL" + " leads to one that" * bool(redirects)
            raise RequestError(f"{subject} {problem}", param=param)
        request = httpx.Request("GET", url, headers=_HEADERS)
        async with aclosing(await transport.handle_async_request(request)) as response:
            if response.has_redirect_location:
                url = url.join(response.headers["location"])
                continue
            if response.status_code != 200:
                raise RequestError(f"the image's host answered {response.status_code}", param=param)
            pieces, size = [], 0
            async for piece in response.aiter_raw():  # Nothing is inflated.
                allowance.take(param, len(piece), size)
                pieces.append(piece)
                size += len(piece)
            return pieces
    raise RequestError(f"the image's URL redirects over {MAX_REDIRECTS} times", param=param)


def _refusal(url: httpx.URL, limits: ImageLimits) -> str | None:
    if url.scheme not in ("http", "https"):
        return "is not data:, http: or https:"
    if url.userinfo:
        return "has a user name or a password"
    host = url.netloc.decode()  # with its port, unless that is the scheme's own
    spellings = {host} if url.port else {host, f"{host}:{443 if url.scheme == 'https' else 80}"}
    if spellings.isdisjoint(limits.allowed_hosts):
        return f"is on {host!r:.100}, which is not in images.allowed_hosts"
    return None
