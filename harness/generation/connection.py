"""An HTTP client for the servers that the user names, and the key that it sends them."""

import os
import ssl

import httpx

from harness.errors import UserError

KEY_VARIABLE = "OPENAI_API_KEY"


def server_url(url: str, flag: str = "--server") -> httpx.URL:
    try:
        parts = httpx.URL(url)
        usable = parts.scheme in ("http", "https") and parts.host and parts.port != 0 and not parts.query
    except httpx.InvalidURL:
        usable = False
    if not usable or "@" in url or not url.isascii():
        raise UserError(f"{flag} must look like http://HOST:PORT/v1, with any key in ${KEY_VARIABLE}.")
    return parts.copy_with(fragment=None)


class Connection(httpx.Client):
    def __init__(self, timeout: float) -> None:
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"${KEY_VARIABLE} has non-ASCII or unprintable characters. Set it again.")
        authorization = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        super().__init__(
            headers={"Content-Type": "application/json", **authorization},
            timeout=timeout,
            verify=ssl.create_default_context(),  # the system's certificates, which may include a private CA
            follow_redirects=False,  # a redirect would take the key to a host that the user did not name
            # No keep-alive: a server that closes an idle connection would cost the next request a retry.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def quoted(self, text: str) -> str:
        """Shorten and quote a server's text, masking the API key in case the server echoed it."""
        return repr((text.replace(self._key, "KEY") if self._key else text)[:300])
