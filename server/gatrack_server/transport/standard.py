"""gRPC's standard health and reflection services, which anyone may call."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from gatrack.errors import InvalidInputError
from gatrack_server.transport.intake import Context, Inbox, Intake, Request

# Kubernetes gives a probe one second by default.
_LONGEST_HEALTH_WAIT_S = 0.5


class StandardServices:
    """The libraries' own handlers would read every request at once, whatever its size."""

    def __init__(self, service: str, intake: Intake) -> None:
        self.health = health.aio.HealthServicer()
        names = service, health.SERVICE_NAME, reflection.SERVICE_NAME
        self._reflection = reflection.aio.ReflectionServicer(names)
        self._intake = intake

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        unary: Any = grpc.stream_unary_rpc_method_handler
        stream: Any = grpc.stream_stream_rpc_method_handler
        checks = {
            "Check": unary(partial(self._ask, self.health.Check), None, serialized),
            "Watch": stream(partial(self._ask, self.health.Watch), None, serialized),
        }
        reflect = {"ServerReflectionInfo": stream(self._reflect, None, serialized)}
        return [
            grpc.method_handlers_generic_handler(health.SERVICE_NAME, checks),
            grpc.method_handlers_generic_handler(reflection.SERVICE_NAME, reflect),
        ]

    async def _ask(self, method: Callable[..., Awaitable[Any]], _: object, context: Context) -> Any:
        """Anyone can keep a request waiting for its turn, and a late answer gets a server killed.

        So one that is not read in time is answered for the whole server, whose state is the same.
        """
        try:
            async with asyncio.timeout(_LONGEST_HEALTH_WAIT_S):
                request = await anext(self._requests(context, health_pb2.HealthCheckRequest), None)
        except TimeoutError:
            request = health_pb2.HealthCheckRequest()
        if request is None:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call has no request")
        return await method(request, context)

    async def _reflect(self, _: object, context: Context) -> None:
        requests = self._requests(context, reflection_pb2.ServerReflectionRequest)
        async for reply in self._reflection.ServerReflectionInfo(requests, context):
            await context.write(reply)

    async def _requests(self, context: Context, kind: type[Request]) -> AsyncIterator[Request]:
        inbox = Inbox(self._intake, context, None)
        try:
            while (request := await inbox.small(kind)) is not None:
                yield request
        except InvalidInputError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))


def serialized(reply: Any) -> bytes:
    return bytes(reply.SerializeToString())
