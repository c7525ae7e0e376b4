"""Tells when its first statement ran."""

import time

STARTED = time.time()


def started() -> float:
    return STARTED


if __name__ == "__main__":
    print(STARTED)
