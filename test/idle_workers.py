"""A positive signal for tests that assert what workers have not done. After a sleep they may just be slow."""

import time


def wait_until_idle(loader, timeout=30):
    """Return when no worker can do more before the caller takes another batch.

    That is when each has answered all its requests, or has said that it waits for its reply to be taken.
    """
    pool = loader._passes.engine()._workforce.pool
    deadline = time.monotonic() + timeout
    with pool.lock:
        while True:
            while pool._head_requests:
                pool._answer(*pool._head_requests.popleft())
            if all(not queue or worker in pool._paused for worker, queue in enumerate(pool.queues)):
                return
            assert time.monotonic() < deadline, f"The workers are still busy after {timeout} s."
            pool._receive(0.1)
