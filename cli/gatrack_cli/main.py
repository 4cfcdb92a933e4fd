"""The `gatrack` command. A subcommand's module is imported only when it runs."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import click

import gatrack
from gatrack._extras import install_command
from gatrack.video import without_secrets
from gatrack_cli.extras import extras_for

# Each subcommand's module and summary.
_COMMANDS = {
    "track": ("commands.track", "Follow objects through a video, an image folder or a camera."),
    "ui": ("ui", "Mark, track, correct and export objects in a local web page."),
    "demo": ("commands.demo", "Track two objects in a generated clip, and show the result."),
    "serve": ("commands.serve", "Run the gRPC server."),
    "eval": ("commands.evaluate", "Score a model or a server on labelled sequences."),
    "bench": ("commands.bench", "Measure throughput and latency under load."),
    "train": ("commands.train", "Train a model from a recipe."),
    "convert": ("commands.convert", "Write a SiamGAT or CGACD checkpoint as a model file."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"gatrack_cli.{_COMMANDS[cmd_name][0]}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        ctx.meta["arguments"] = list(args)
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Click ends quietly on this, as `gatrack track | head` should.
        except click.UsageError as error:
            # These quote arguments, and a misplaced one may be an address with a password.
            if (safe := without_secrets(error.format_message())) == error.format_message():
                raise
            raise click.UsageError(safe, error.ctx) from None
        except (gatrack.GatrackError, OSError) as error:
            raise click.ClickException(str(error)) from error
        except ModuleNotFoundError as error:
            raise click.ClickException(_cure(error.name, ctx.meta["arguments"])) from error


def _cure(module: str | None, arguments: list[str]) -> str:
    """Names all that the command line needs, so that one installation is enough."""
    extras = extras_for(arguments)
    if module != "cv2" and find_spec("cv2"):
        extras.discard("opencv")  # It would overwrite the user's build.
    cure = f"run: {install_command(*extras)}"
    if module == "cv2":
        return f"this command needs OpenCV; install your own build, or {cure}"
    return f"this command needs {module}; {cure}"


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(gatrack.__version__, prog_name="gatrack")
def main() -> None:
    """Visual object tracking: mark objects in one frame, and follow them through the rest."""
