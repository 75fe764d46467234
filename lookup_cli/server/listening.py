"""What the server takes, and its socket, which is opened before the model loads."""

import errno
import ipaddress
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from cache_formats.support.errors import InputError, UsageError, one_line

if TYPE_CHECKING:
    import ssl

HEADER_SECONDS = 10
MAX_BODY_BYTES = 16 << 20
BODY_SECONDS = 60
# Of all large bodies that are being read or made ready. A small one is always taken.
MAX_HELD_BYTES, SMALL_BODY_BYTES = 256 << 20, 1 << 18
MAX_BODY_VALUES = 1 << 21  # Counted by commas and opening brackets, before the body is parsed.
UNREAD_SECONDS = 300  # For which a client may leave its stream unread.
MAX_COUNTED_TOKENS = 1 << 18  # Or the context, if that is larger.
DEFAULT_QUEUE = 64
STOP_SECONDS = 10  # From a signal to the exit, as `docker stop` allows.
ROUTER_VARIABLE = "LOOKUP_ROUTER_SOCKET"  # A router sets it for a model's process; see `inlet.py`.


def listen(host: str, port: int) -> socket.socket:
    """Clients that come early wait until the server is ready."""
    if "," in host or host.endswith(".sock"):
        raise InputError(f"--host {host}: takes one IP address or name; 0.0.0.0 stands for all")
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host}: is no address: {one_line(error)}") from None
    try:
        listener = socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        is_hosts_fault = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
        subject = f"--host {host}" if is_hosts_fault else f"--port {port}"
        raise InputError(f"{subject}: cannot listen: {os.strerror(error.errno or 0)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit it.
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket, *, has_tls: bool) -> str:
    (host, port, *_), scheme = listener.getsockname(), "https" if has_tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def tls_for(certificate: Path | None, key: Path | None) -> "ssl.SSLContext | None":
    if not (certificate or key):
        return None
    if not (certificate and key):
        raise UsageError("--ssl-cert-file and --ssl-key-file go together; give both")
    import ssl

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # OpenSSL would ask for one.
    except OSError as error:
        cause = (
            "are no certificate and its key, in PEM without a password"
            if isinstance(error, ssl.SSLError)
            else f"cannot be read: {error.strerror}"
        )
        raise InputError(f"{certificate} and {key}: {cause}") from None
    return context
