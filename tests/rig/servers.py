"""A real `lookup serve` on loopback, in a process of its own."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

CHAT = "/v1/chat/completions"
PATIENCE = 120  # Seconds, after which a wait counts as a hang.


class Server:
    def __init__(self, *flags, key=None, program=("-m", "lookup_cli"), **options):
        command = [sys.executable, *program, "serve", "--port", "0", *map(str, flags)]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)
        self.lines = []
        for line in self.process.stderr:
            self.lines.append(line)
            if found := re.match(r"Serving .* at https?://.*:(\d+)\S*/v1", line):
                break
        else:
            raise AssertionError(self.lines)
        self._logging = threading.Thread(target=self.lines.extend, args=[self.process.stderr])
        self._logging.start()
        self.port = int(found[1])
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=PATIENCE
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def workers(self):
        """The models' processes behind a router, by the names of their files."""
        found = {}
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error, ValueError):
                if "serve" in (words := child.cmdline()):
                    found[Path(words[words.index("-m", 3) + 1]).stem] = child
        return found

    def loaded(self):
        return [model["name"] for model in self.http.get("/api/ps").json()["models"]]

    def stop(self):
        """Send SIGTERM, and return the exit status and the log."""
        self.process.terminate()
        return self.wait()

    def wait(self):
        status = self.process.wait(PATIENCE)
        self._logging.join()
        return status, "".join(self.lines)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and s.labels == labels)

    def wait_for(self, name, value, **labels):
        until(lambda: self.metric(name, **labels) == value)

    @contextlib.contextmanager
    def unread(self, body):
        """Send a request, read nothing, and leave at the end of the block."""
        content = json.dumps(body)
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            connection.connect(("127.0.0.1", self.port))
            head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
            connection.sendall(f"{head}\r\n\r\n{content}".encode())
            yield connection


def until(is_so):
    deadline = time.monotonic() + PATIENCE
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def user(text):
    return [{"role": "user", "content": text}]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
