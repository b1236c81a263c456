"""Limits how often the training loop does a periodic job."""

import math
import time


class IntervalTimer:
    def __init__(self, is_expired: bool = False) -> None:
        self._last_time = -math.inf if is_expired else time.monotonic()

    def is_due(self, interval_seconds: float) -> bool:
        """Return whether `interval_seconds` have passed, and if so restart the timer."""
        now = time.monotonic()
        if now - self._last_time < interval_seconds:
            return False
        self._last_time = now
        return True

    def expire(self) -> None:
        self._last_time = -math.inf
