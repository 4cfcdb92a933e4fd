"""An error, in words for the page."""

from gatrack import GatrackError


def cause(error: Exception) -> str:
    """Never empty. The text of an error that is not ours may mean little without its kind."""
    if isinstance(error, GatrackError | OSError) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
