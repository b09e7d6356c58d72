"""The dashboard's files. They hold no data, and so need no key."""

from pathlib import Path

from fastapi import APIRouter, Request, Response

FOLDER = Path(__file__).parents[2] / "dashboard"
FILES = {
    "/dashboard": ("index.html", "text/html"),
    "/dashboard.css": ("dashboard.css", "text/css"),
    "/dashboard.js": ("dashboard.js", "text/javascript"),
}
_POLICY = "default-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"

routes = APIRouter(include_in_schema=False)


def _file(request: Request) -> Response:
    name, kind = FILES[request.scope["route"].path]
    headers = {"content-security-policy": _POLICY, "cache-control": "no-cache"}
    return Response((FOLDER / name).read_bytes(), headers=headers, media_type=kind)


for _path in FILES:
    routes.get(_path)(_file)
