"""A session's conversation with a server, written once for both clients."""
