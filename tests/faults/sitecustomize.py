"""Fault injection for one pipeline stage. Python runs this at start-up if its directory is on PYTHONPATH."""

import os
import resource
import signal
import sys


def kill_before_publishing(event, arguments):
    """Kill the stage and DVC when an output is complete but still has its temporary name."""
    if event == "os.rename" and not os.fspath(arguments[1]).startswith("/"):
        os.killpg(0, signal.SIGKILL)


if sys.orig_argv[2:3] == [f"stages.{os.environ['FAULTY_STAGE']}"]:
    if os.environ["FAULT"] == "kill":
        sys.addaudithook(kill_before_publishing)
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
