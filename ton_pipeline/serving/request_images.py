"""The images of a request to `ton serve`: inside the request, or on an allowed host. Never on this machine's disk."""

import base64
import re
from collections.abc import Collection
from urllib.parse import urlsplit

import requests

from ton_pipeline.errors import TonError

MAX_BYTES = 64_000_000
"""Of a request, and of all the images that are fetched for it."""
TIMEOUT_SECONDS = 10
_DATA_ADDRESS = re.compile(r"data:[^,]{0,200};base64,")
_POSTSCRIPT = (b"%!PS", b"\xc5\xd0\xd3\xc6")
"""Pillow would hand such a file to Ghostscript, which runs it as a program."""


def checked_hosts(written: list[str]) -> list[str]:
    for host in written:
        if not re.fullmatch(r"[\w.-]+(:\d+)?", host):
            raise TonError(f"--allow-image-host: `{host}` is not a host's name. Give one such as `images.example.com`.")
    return [host.lower() for host in written]


def read_images(urls: list[str], hosts: Collection[str]) -> list[bytes]:
    """An address is allowed if it names its host, and its port if any, exactly as one of `hosts` does."""
    images: list[bytes] = []
    for url in urls:
        if start := _DATA_ADDRESS.match(url):
            images.append(_decoded(url[start.end() :]))
        elif address := _allowed(url, hosts):
            images.append(_fetched(address, MAX_BYTES - sum(map(len, images))))
        else:
            raise TonError(
                "send each image inside the request, as `data:image/png;base64,...`. The server reads no path, and "
                "fetches an address only from a host that it was given in `--allow-image-host`"
            )
        if images[-1].startswith(_POSTSCRIPT):
            raise TonError("the image is a PostScript program. Send it as a PNG or a JPEG")
    return images


def _decoded(text: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(text + "==")
    except ValueError as error:
        raise TonError("the image's base64 text is damaged or cut short") from error


def _allowed(url: str, hosts: Collection[str]) -> str | None:
    """The address as requests would send it, since URL parsers differ on where an odd one leads."""
    try:
        address = requests.Request("GET", url).prepare().url or ""
        parts = urlsplit(address)
    except ValueError:
        return None
    return address if parts.scheme in ("http", "https") and parts.netloc in hosts else None


def _fetched(address: str, room: int) -> bytes:
    """A redirect is not followed, because it could lead to any host."""
    content = bytearray()
    try:
        # requests reads the whole body of a redirect even where it does not follow it, so the status is checked first.
        hooks = {"response": _refuse_failure}
        with requests.get(
            address, stream=True, allow_redirects=False, timeout=TIMEOUT_SECONDS, hooks=hooks
        ) as response:
            for chunk in response.iter_content(2**20):
                content += chunk
                if len(content) > room:
                    raise TonError(f"its images have over {MAX_BYTES // 10**6} MB")
    except requests.RequestException as error:
        raise TonError(f"the image could not be fetched: {type(error).__name__}") from error
    return bytes(content)


def _refuse_failure(response: requests.Response, **_: object) -> None:
    if response.status_code != 200:
        response.close()
        raise TonError(f"the image's host answered with status {response.status_code}")
