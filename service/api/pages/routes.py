"""GET /, the chat page, and the files under /static."""

from pathlib import Path

from fastapi.responses import FileResponse

from latentserve.service.api.http.routing import Access, Router, RouteTable
from latentserve.service.api.http.static_files import REVALIDATE, RevalidatedFiles

FOLDER = Path(__file__).parent
# The page shows a model's text, which anything in its prompt may have dictated.
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",  # so only the sanitiser can turn a string into markup
)
PAGE_HEADERS = REVALIDATE | {
    "Content-Security-Policy": "; ".join(POLICY),
    "Referrer-Policy": "same-origin",
    "X-DNS-Prefetch-Control": "off",  # a link's host name could carry a conversation's text away without a click
}

router = Router(Access.PUBLIC)


def add_chat_page(routes: RouteTable) -> None:
    routes.include(router)
    routes.mount("/static", RevalidatedFiles(directory=FOLDER / "static"), Access.PUBLIC)


@router.get("/", include_in_schema=False)
async def chat_page() -> FileResponse:
    return FileResponse(FOLDER / "chat.html", headers=PAGE_HEADERS)
