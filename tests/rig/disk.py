import contextlib
import resource


@contextlib.contextmanager
def full_disk():
    """Simulates a full disk: no file of this process may grow past 1 KB, so writes fail halfway."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
