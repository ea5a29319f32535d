"""Who may call each route. A router says so for its routes, and the gateway enforces it before it reads a body."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any

from fastapi import APIRouter, FastAPI, Security
from fastapi.security import HTTPBearer
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Scope

from latentserve.service.api.http.errors import ErrorBody

ADMIN_RESPONSES: dict[int | str, dict[str, Any]] = {403: {"model": ErrorBody, "description": "Only for an admin's key"}}


class Access(Enum):
    """Who may call a route. On a server with no keys, everyone is an admin."""

    PROBE = "probe"  # anyone, and it skips the gateway: it is not logged, and never waits
    PUBLIC = "public"  # anyone
    KEY = "key"  # any key
    ADMIN = "admin"  # an admin's key


class Router(APIRouter):
    """A group of routes that the same callers may use."""

    def __init__(self, access: Access, **settings: Any) -> None:
        super().__init__(**settings)
        self.access = access


class RouteTable:
    """Adds routes to an application, and keeps who may call each. Those that it has already, its docs, are public."""

    def __init__(self, app: FastAPI, *, has_keys: bool) -> None:
        self._app = app
        self._entries: list[tuple[BaseRoute, Access]] = [(route, Access.PUBLIC) for route in app.routes]
        self._included: list[BaseRoute] = []  # the routers' own routes, which FastAPI wraps
        self._key_box = [Security(HTTPBearer(auto_error=False))] if has_keys else []  # for /docs. It checks nothing.

    def include(self, router: Router) -> None:
        dependencies = self._key_box if router.access in (Access.KEY, Access.ADMIN) else []
        responses = ADMIN_RESPONSES if router.access is Access.ADMIN else {}
        with self._declaring(router.access):
            self._app.include_router(router, dependencies=dependencies, responses=responses)
        self._included += router.routes

    def mount(self, path: str, files: ASGIApp, access: Access) -> None:
        with self._declaring(access):
            self._app.mount(path, files)

    @contextmanager
    def _declaring(self, access: Access) -> Iterator[None]:
        num_before = len(self._app.routes)
        yield
        self._entries += [(route, access) for route in self._app.routes[num_before:]]

    def check_complete(self) -> None:
        """Raise if the application has been given a route in any other way."""
        declared = {id(route) for route, _ in self._entries}
        for route in self._app.routes:
            if id(route) not in declared:
                raise TypeError(f"{route} does not say who may call it. Put it on a Router, and include that here.")

    def access(self, scope: Scope) -> Access:
        """Return who may call the route that a request is for. With no such route, only a key gets the 404 or 405."""
        return next((access for route, access in self._entries if _matches(route, scope)), Access.KEY)

    def declared_path(self, scope: Scope) -> str:
        """Return the path of a request's route, which has none of the client's text, or "-" if it has no route.

        A request that the gateway refuses never reaches FastAPI, which would have put its route in the scope.
        """
        route = scope.get("route") or next((route for route in self._included if _matches(route, scope)), None)
        return getattr(route, "path", "-")


def _matches(route: BaseRoute, scope: Scope) -> bool:
    match, _ = route.matches(dict(scope))  # a copy, as FastAPI writes to it
    return match is Match.FULL
