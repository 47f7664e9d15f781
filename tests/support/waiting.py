import time


def wait_until(condition, timeout_s=60, what="the condition"):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"{what} never came true"
        time.sleep(0.02)
    return value
