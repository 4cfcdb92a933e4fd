"""The gatrack SDK. docs/api.md describes it.

with gatrack.Client("localhost:50051") as client:
    with client.start_session(first_frame, (x, y, width, height)) as session:
        for result in session.track(frames):
            print(result.frame_id, result.box, result.score, result.state)
"""

from gatrack._frames import Detection, Frame, MoveTarget, Points, RemoveTarget, SetTarget
from gatrack._local import LocalClient, LocalSession
from gatrack._packets import Packet, VideoFormat
from gatrack._private_server import local_server
from gatrack._results import Limits, Result, ServerInfo, SessionInfo, State, Target
from gatrack._session.async_client import AsyncClient, AsyncResults, AsyncSession
from gatrack._session.client import Client, Session
from gatrack._session.connection import Tls
from gatrack._session.reading import Results
from gatrack._tracker import Tracker
from gatrack.errors import (
    AuthenticationError,
    ConfigurationError,
    DeadlineExceededError,
    FrameDroppedError,
    GatrackError,
    InternalError,
    InvalidBoxError,
    InvalidFrameError,
    InvalidInputError,
    LimitExceededError,
    ServerFullError,
    ServerUnavailableError,
    SessionClosedError,
    SessionError,
    SessionIncompatibleError,
    SessionLostError,
    SessionNotFoundError,
    SessionSupersededError,
    UnknownTargetError,
    UnsupportedError,
    VideoError,
)
from gatrack.geometry import Box, Point
from gatrack.masks import RunLengths
from gatrack.video import open_video

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "AsyncResults",
    "AsyncSession",
    "AuthenticationError",
    "Box",
    "Client",
    "ConfigurationError",
    "DeadlineExceededError",
    "Detection",
    "Frame",
    "FrameDroppedError",
    "GatrackError",
    "InternalError",
    "InvalidBoxError",
    "InvalidFrameError",
    "InvalidInputError",
    "LimitExceededError",
    "Limits",
    "LocalClient",
    "LocalSession",
    "MoveTarget",
    "Packet",
    "Point",
    "Points",
    "RemoveTarget",
    "Result",
    "Results",
    "RunLengths",
    "ServerFullError",
    "ServerInfo",
    "ServerUnavailableError",
    "Session",
    "SessionClosedError",
    "SessionError",
    "SessionIncompatibleError",
    "SessionInfo",
    "SessionLostError",
    "SessionNotFoundError",
    "SessionSupersededError",
    "SetTarget",
    "State",
    "Target",
    "Tls",
    "Tracker",
    "UnknownTargetError",
    "UnsupportedError",
    "VideoError",
    "VideoFormat",
    "local_server",
    "open_video",
]
