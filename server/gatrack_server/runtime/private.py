"""A server for `gatrack.local_server`, which runs this module with its settings as JSON.

It prints its address or its error as a line of JSON, and serves until its input is closed.
"""

import json
import sys

from gatrack.errors import GatrackError


def main() -> None:
    try:
        from gatrack_server.runtime.background import background_server
        from gatrack_server.runtime.settings import private_settings

        with background_server(private_settings(**json.loads(sys.argv[1]))) as server:
            _report(address=server.address)
            sys.stdin.read()
    except ModuleNotFoundError as error:
        _report(error=f'a local server needs {error.name}: install "gatrack[server]"')
    except GatrackError as error:
        _report(error=str(error))


def _report(**fields: str) -> None:
    print(json.dumps(fields), flush=True)


if __name__ == "__main__":
    main()
