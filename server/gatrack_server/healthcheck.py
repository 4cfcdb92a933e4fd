"""`python -m gatrack_server.healthcheck` exits with 0 if the server on this machine is serving."""

import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from gatrack_server.server import join_address
from gatrack_server.settings import load_settings

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def main() -> None:
    settings = load_settings()
    address = join_address(_LOOPBACK_FOR.get(settings.host, settings.host), settings.port)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 3)
        except grpc.RpcError as error:
            sys.exit(f"{address}: {error.code().name}")
    if reply.status != health_pb2.HealthCheckResponse.SERVING:
        sys.exit(f"{address}: not serving")


if __name__ == "__main__":
    main()
