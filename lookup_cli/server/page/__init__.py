"""The chat page. Its files are static, and its policy lets it load nothing else."""

from importlib import resources

from starlette.responses import Response
from starlette.routing import Route

PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes() -> list[Route]:
    return [_route(path, *entry) for path, entry in PAGE_FILES.items()]


def _route(path: str, name: str, kind: str) -> Route:
    content = resources.files(__package__).joinpath(name).read_bytes()

    async def respond(_request: object) -> Response:
        return Response(content, headers=_HEADERS, media_type=kind)

    return Route(path, respond)
