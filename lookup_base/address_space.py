"""What `ulimit -v` leaves. Native code aborts when it runs out, so we look before it starts."""

import resource

from lookup_base.errors import OutOfMemoryError

COMPILER_BYTES = 192 << 20


def address_space_limit() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def check_address_space(subject: str, num_bytes: int) -> None:
    if (limit := address_space_limit()) is not None:
        import psutil

        if psutil.Process().memory_info().vms + num_bytes > limit:
            raise OutOfMemoryError(f"{subject} ({num_bytes / 1e6:,.0f} MB)")
