"""Mock download servers. Set JAXCNN_MIRROR to the address that one of them yields."""

import socket
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

from tests.data import samples


class _Handler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextmanager
def serve_directory(directory, handler=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler or partial(_Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def serve_with_faults(content, faults, *, resumes=True):
    """Serve `content` at any path, with one of `faults` per request. Yield the URL and request offsets."""
    faults, offsets, shutdown = iter(faults), [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        log_message = _Handler.log_message

        def do_GET(self):
            fault = next(faults, None)
            offsets.append(start := int(self.headers.get("Range", "bytes=0-")[6:-1]) * resumes)
            if fault == "busy":
                return self.send_error(503)
            if fault == "silent":
                return shutdown.wait()
            body = b"\n<!doctype html><title>Sign in</title>" if fault == "page" else content[start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:100] if fault in ("cut", "stall") else b"" if fault == "nothing" else body)
            return fault == "stall" and shutdown.wait()

    with serve_directory(None, Handler) as address:
        try:
            yield address, offsets
        finally:
            shutdown.set()


@contextmanager
def closed_port(*, silent=False):
    """Yield the URL of a port that refuses connections or, if `silent`, accepts them and never responds."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        if silent:
            reserved.listen()
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def fill_mirror(directory):
    """Write mocks of the four downloadable datasets. Return `{name: {split: (images, labels)}}`."""
    return {
        "mnist": samples.write_mnist(directory / "mnist"),
        "fashion_mnist": samples.write_mnist(directory / "fashion_mnist", train=30),
        "cifar10": samples.write_cifar_archive(directory / "cifar10"),
        "cifar100": samples.write_cifar_archive(directory / "cifar100", classes=100),
    }
