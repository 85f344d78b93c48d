import time


def wait_for(condition, what="the condition", seconds=90):
    """Poll until `condition()` is truthy and return its value. The limit only ends a test that has failed."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value
