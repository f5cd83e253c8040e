"""On the import path of a launch under test. FAULT="kill step-000000060" strikes while that checkpoint is written."""

import errno
import os
import signal
import sys


def strike(event, arguments):
    if event != "open" or not str(arguments[0]).endswith("state.safetensors") or checkpoint not in str(arguments[0]):
        return
    if isinstance(arguments[1], str) and "w" in arguments[1]:
        half = os.open(arguments[0], os.O_CREAT | os.O_WRONLY)
        os.write(half, b"half a checkpoint")
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


fault, checkpoint = os.environ["FAULT"].split()
sys.addaudithook(strike)
