"""The dashboard's files. They hold no data, and so need no key."""

from pathlib import Path

from fastapi import APIRouter, Request, Response

FOLDER = Path(__file__).parents[2] / "dashboard"
_KINDS = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_ENTRIES = {
    "index.html": "/dashboard",
    "dashboard.css": "/dashboard.css",
    "dashboard.js": "/dashboard.js",
}
FILES = {
    _ENTRIES.get(file.name, f"/dashboard/{file.name}"): file
    for file in FOLDER.iterdir()
    if file.suffix in _KINDS
}
_POLICY = "default-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"

routes = APIRouter(include_in_schema=False)


def _file(request: Request) -> Response:
    file = FILES[request.scope["route"].path]
    headers = {"content-security-policy": _POLICY, "cache-control": "no-cache"}
    return Response(file.read_bytes(), headers=headers, media_type=_KINDS[file.suffix])


for _path in FILES:
    routes.get(_path)(_file)
