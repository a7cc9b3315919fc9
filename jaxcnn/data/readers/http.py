"""Resumable HTTP downloads, with retries and timeouts."""

import os
from http import HTTPStatus
from pathlib import Path

import requests
import urllib3
from requests.adapters import HTTPAdapter

from jaxcnn import terminal

TIMEOUTS = 10.0, 60.0  # connect and read timeouts, in seconds
BACKOFF_SECONDS = 1.0  # initial retry delay in seconds, doubled on each retry

_RETRYABLE_STATUS_CODES = (408, 429, 500, 502, 503, 504)
_MAX_RETRIES_WITHOUT_PROGRESS = 3


class Failure(Exception):
    """A failed request. The message is a predicate, to be printed after the URL."""


def probe_url(url: str) -> None:
    _send_request(url, 0).close()


def download_file(url: str, target: Path, *, quiet: bool) -> None:
    """Download `url` to `target`, resuming from its current size. A failure keeps the partial file."""
    target.touch()
    max_offset = retry_count = 0
    with terminal.create_progress_bar(show=not quiet) as bar, target.open("r+b") as file:
        task = bar.add_task(target.name)
        while True:
            with _send_request(url, start := file.seek(0, os.SEEK_END)) as response:
                if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # already complete
                    return
                if response.status_code != HTTPStatus.PARTIAL_CONTENT:  # no range support
                    start = file.seek(file.truncate(0))
                length = response.headers.get("Content-Length")
                bar.update(task, completed=start, total=start + int(length) if length else None)
                try:
                    while chunk := response.raw.read1(1 << 20, decode_content=False):
                        bar.advance(task, file.write(chunk))
                    return
                except urllib3.exceptions.HTTPError as error:
                    retry_count = 0 if file.tell() > max_offset else retry_count + 1
                    max_offset = max(max_offset, file.tell())
                    if retry_count == _MAX_RETRIES_WITHOUT_PROGRESS:
                        reason = _get_root_cause(error)
                        raise Failure(f"keeps disconnecting after {max_offset:,} bytes ({reason})") from error


def _send_request(url: str, start: int) -> requests.Response:
    # Connection errors get one retry only: without a network, every attempt fails.
    retries = urllib3.Retry(
        total=6,
        connect=1,
        read=2,
        other=0,
        status_forcelist=_RETRYABLE_STATUS_CODES,
        backoff_factor=BACKOFF_SECONDS,
        raise_on_status=False,
    )
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retries))
    try:
        response = session.get(url, headers=headers, stream=True, timeout=TIMEOUTS)
    except requests.RequestException as error:
        raise Failure(f"cannot be reached ({_get_root_cause(error)})") from error
    if not (response.ok or response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):
        response.close()
        raise Failure(f"answers {response.status_code} {response.reason}")
    return response


def _get_root_cause(error: BaseException) -> str:
    """Return the underlying error, such as a certificate or proxy error, without its wrappers."""
    cause = error.args[0] if error.args and isinstance(error.args[0], BaseException) else error
    return str(getattr(cause, "reason", None) or cause)
