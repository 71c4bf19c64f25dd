"""The secret that the processes of a run demand of each other."""

import hmac
import os

TOKEN_VARIABLE = "TREADLE_TOKEN"


def shared_token() -> str:
    """Empty when there is none. One that was read from a file often ends in a newline."""
    return os.environ.get(TOKEN_VARIABLE, "").strip()


def bears(authorization: str, token: str) -> bool:
    """Whether an Authorization header holds the token. The time that it takes gives nothing away."""
    return hmac.compare_digest(os.fsencode(authorization), os.fsencode(f"Bearer {token}"))
