"""The secret that the processes of a run demand of each other."""

import os

TOKEN_VARIABLE = "TREADLE_TOKEN"


def shared_token() -> str:
    """Empty when there is none. One that was read from a file often ends in a newline."""
    return os.environ.get(TOKEN_VARIABLE, "").strip()
