"""The one table between gatrack's errors, the contract's error codes and gRPC's statuses."""

from collections.abc import Iterable
from typing import Any

import grpc

from gatrack import errors
from gatrack.v1 import tracker_pb2 as pb

ERROR_KEY = "gatrack-error"
SESSION_KEY = "gatrack-session"
# HAProxy resets a refused call that is still sending, and gRPC then drops its status and details.
_MESSAGE_KEY = "gatrack-message-bin"

_Status = grpc.StatusCode
_TABLE: dict[type[errors.GatrackError], tuple[pb.ErrorCode, grpc.StatusCode]] = {
    errors.InvalidInputError: (pb.ERROR_CODE_INVALID_INPUT, _Status.INVALID_ARGUMENT),
    errors.InvalidFrameError: (pb.ERROR_CODE_INVALID_FRAME, _Status.INVALID_ARGUMENT),
    errors.InvalidBoxError: (pb.ERROR_CODE_INVALID_BOX, _Status.INVALID_ARGUMENT),
    errors.UnknownTargetError: (pb.ERROR_CODE_UNKNOWN_TARGET, _Status.INVALID_ARGUMENT),
    errors.UnsupportedError: (pb.ERROR_CODE_UNSUPPORTED, _Status.INVALID_ARGUMENT),
    errors.LimitExceededError: (pb.ERROR_CODE_LIMIT_EXCEEDED, _Status.INVALID_ARGUMENT),
    errors.SessionNotFoundError: (pb.ERROR_CODE_SESSION_NOT_FOUND, _Status.NOT_FOUND),
    errors.SessionSupersededError: (pb.ERROR_CODE_SESSION_SUPERSEDED, _Status.ABORTED),
    errors.SessionIncompatibleError: (
        pb.ERROR_CODE_SESSION_INCOMPATIBLE,
        _Status.FAILED_PRECONDITION,
    ),
    errors.AuthenticationError: (pb.ERROR_CODE_UNAUTHENTICATED, _Status.UNAUTHENTICATED),
    errors.ServerFullError: (pb.ERROR_CODE_SERVER_FULL, _Status.RESOURCE_EXHAUSTED),
    errors.ServerUnavailableError: (pb.ERROR_CODE_SERVER_UNAVAILABLE, _Status.UNAVAILABLE),
    errors.InternalError: (pb.ERROR_CODE_INTERNAL, _Status.INTERNAL),
}
_BY_CODE: dict[int, type[errors.GatrackError]] = {code: kind for kind, (code, _) in _TABLE.items()}
_BY_NAME = {pb.ErrorCode.Name(code): kind for code, kind in _BY_CODE.items()}
ERROR_NAMES = {
    code: pb.ErrorCode.Name(code).removeprefix("ERROR_CODE_").lower() for code in _BY_CODE
}


def _row(error: errors.GatrackError) -> tuple[pb.ErrorCode, grpc.StatusCode]:
    return _TABLE.get(type(error), _TABLE[errors.InternalError])


def code_of(error: errors.GatrackError) -> pb.ErrorCode:
    return _row(error)[0]


def status_of(
    error: errors.GatrackError,
) -> tuple[grpc.StatusCode, str, tuple[tuple[str, str | bytes], ...]]:
    """A failed call's status code, details and trailing metadata."""
    code, status = _row(error)
    trailers = (ERROR_KEY, pb.ErrorCode.Name(code)), (_MESSAGE_KEY, str(error).encode())
    return status, str(error), trailers


def error_from_frame(error: pb.FrameError) -> errors.GatrackError:
    return _BY_CODE.get(error.code, errors.GatrackError)(error.message)


def error_from_call(error: grpc.RpcError, address: str) -> errors.GatrackError:
    """The server's own error if it named one; otherwise what the transport's status means."""
    details, status = error.details(), error.code()
    pairs: Iterable[Any] = error.trailing_metadata() or ()
    trailers = dict(iter(pairs))
    if ERROR_KEY in trailers:
        message = trailers.get(_MESSAGE_KEY, b"").decode(errors="replace") or details
        named = _BY_NAME.get(trailers[ERROR_KEY], errors.GatrackError)(message)
        named.from_server = True
        return named
    # A proxy that resets a stream, or a write that races its end, gives the last two.
    if status in (_Status.UNAVAILABLE, _Status.CANCELLED, _Status.INTERNAL, _Status.UNKNOWN):
        return errors.ServerUnavailableError(f"cannot reach the server at {address}: {details}")
    if status == _Status.UNIMPLEMENTED:
        return errors.ServerUnavailableError(f"{address} is not a gatrack server: {details}")
    if status == _Status.DEADLINE_EXCEEDED:
        return errors.DeadlineExceededError(f"the server at {address} did not answer in time")
    if status == _Status.RESOURCE_EXHAUSTED and "Concurrent RPC limit" in (details or ""):
        return errors.ServerFullError(f"the server at {address} has its limit of calls")
    if status in (_Status.UNAUTHENTICATED, _Status.PERMISSION_DENIED):
        return errors.AuthenticationError(f"{address} refused the caller: {details}")
    if status == _Status.RESOURCE_EXHAUSTED:
        return errors.LimitExceededError(details)
    return errors.InternalError(f"the call to {address} failed with {status.name}: {details}")
