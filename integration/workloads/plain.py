"""A server that holds nothing unusual. It takes START_SECONDS to start, and reads the file READ."""

import os
import sys
import time

from serve import read, serve

time.sleep(float(os.environ.get("START_SECONDS", "0")))
if "READ" in os.environ:
    read(os.environ["READ"])
copied = os.environ[os.environ["COPY"]] if "COPY" in os.environ else None
print("started")


def say(text):
    print(text)
    with open("/dev/stderr", "w") as stderr:
        print(text.upper(), file=stderr)


def variable(name):
    return os.environ.get(name)


def arguments():
    return sys.argv[1:]


def copy():
    return copied


serve(say, variable, arguments, copy)
