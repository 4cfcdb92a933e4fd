"""The web application: the page's files, the library's routes, and errors as messages."""

import mimetypes
import re
import sqlite3
import tempfile
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from gatrack import GatrackError
from gatrack_cli.ui import routes
from gatrack_cli.ui.causes import cause
from gatrack_cli.ui.guard import OwnPageOnly
from gatrack_cli.ui.library import Library


def create_app(library: Library, port: int, token: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.library = library
    app.add_middleware(OwnPageOnly, port=port, token=token)
    for kind in GatrackError, RequestValidationError, OSError, sqlite3.Error, ClientDisconnect:
        app.add_exception_handler(kind, _explain)
    app.add_exception_handler(Exception, _explain)  # Unlike those, it also logs a traceback.

    @app.get("/api/videos")
    def recent() -> list[dict[str, object]]:
        return library.recent()

    @app.post("/api/videos")
    async def upload(request: Request, name: str) -> dict[str, str]:
        suffix = re.search(r"(\.[A-Za-z0-9]{1,8})?$", name)  # Some formats are known only by it.
        library.make_folders()
        with tempfile.TemporaryDirectory(prefix="upload-", dir=library.cache) as folder:
            path = Path(folder, f"video{suffix[0] if suffix else ''}")
            with path.open("wb") as file:
                async for chunk in request.stream():
                    await run_in_threadpool(file.write, chunk)
            return {"key": await run_in_threadpool(library.add, path, name or path.name)}

    app.include_router(routes.router)
    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may say otherwise.
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


def _explain(_: Request, error: Exception) -> JSONResponse:
    message, status = cause(error), 400 if isinstance(error, GatrackError) else 500
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        message, status = f"{fault['loc'][-1]}: {fault['msg']}", 400
    return JSONResponse({"detail": message}, status)
