"""What a failed `track` does with the output that it has written so far."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from gatrack_model.formats.files import replacing


@contextmanager
def keeping_partial(path: Path) -> Iterator[Path]:
    """As `replacing`, but a failed run's draft is kept, under a name that no file has."""
    with replacing(path) as draft:
        try:
            yield draft
        except BaseException:
            if draft != path and draft.exists():
                kept = path.resolve()
                while kept.exists():
                    kept = kept.with_stem(f"{kept.stem}.partial")
                draft.replace(kept)
                click.echo(f"The frames tracked so far are in {kept}", err=True)
            raise
