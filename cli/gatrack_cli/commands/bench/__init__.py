"""`gatrack bench`, a load generator."""

from gatrack_cli.commands.bench.cli import command

__all__ = ["command"]
