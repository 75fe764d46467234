"""The life of a server that generates: saving what it learns, and watching its engine."""

import asyncio
import logging
import threading
import time

from cache_formats.support.errors import InputError
from lookup_cli.kv.disk import flush_all
from lookup_cli.protocol.errors import ApiError, describe_fault
from lookup_cli.server.running import GRACE_SECONDS, Lifecycle
from lookup_cli.server.service import PROGRESS_SECONDS, Service

_FLUSH_SECONDS = 3  # For the prompt cache.
_log = logging.getLogger("lookup")


class Upkeep(Lifecycle):
    def __init__(self, service: Service, save_seconds: float, *, exits_if_hung: bool) -> None:
        self._exits_if_hung = exits_if_hung
        self._service, self._core = service, service.model.core
        self._saver, self._logged = _Saver(service, save_seconds), time.monotonic()

    def tick(self) -> bool:
        """A dead engine ends the process, for a router or a supervisor to start it again."""
        if time.monotonic() - self._logged >= PROGRESS_SECONDS:
            self._logged = time.monotonic()
            self._service.log_progress()
        if error := self._core.fatal_error:
            cause = error if isinstance(error, InputError) else describe_fault(error)
            _log.error(f"The engine has stopped, so the server exits: {cause}.")
        elif self._exits_if_hung and not self._core.is_healthy:
            _log.error("A step hangs, so the model's process exits.")
            return True
        return bool(error)

    def begin_to_stop(self) -> None:
        self._saver.is_due.set()  # This save has all the time left, and the last one little to add.
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._fail_requests)

    def close(self) -> int:
        has_saved = self._saver.save("What was learned since the last save is lost.")
        if self._service.log:
            self._service.log.close()
        flush_all(_FLUSH_SECONDS)
        return 0 if has_saved and self._core.is_healthy else 1

    def _fail_requests(self) -> None:
        """This repeats, since a request that was being prepared reaches the engine later."""
        self._core.fail_all(ApiError("the server is shutting down", 503))
        asyncio.get_running_loop().call_later(0.1, self._fail_requests)


class _Saver:
    """Saves on a thread of its own, which no failed save ends."""

    def __init__(self, service: Service, seconds: float) -> None:
        self._session, self._seconds = service.session, seconds
        self.is_due = threading.Event()
        threading.Thread(target=self._run, name="saver", daemon=True).start()

    def save(self, consequence: str) -> bool:
        try:
            self._session.save()
        except Exception as error:
            cause = (
                error
                if isinstance(error, InputError)
                else f"Saving failed: {describe_fault(error)}"
            )
            _log.error(f"{cause}. {consequence}")
            return False
        return True

    def _run(self) -> None:
        while True:
            self.is_due.wait(self._seconds)
            self.is_due.clear()
            if self._session.has_unsaved:
                self.save("It will be tried again.")
