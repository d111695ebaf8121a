"""Reports who it thinks it is, in a parent and in a forked worker."""

import multiprocessing
import os
import platform
import random
import ssl
import sys
import uuid
from pathlib import Path

from serve import serve

TOKEN = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")
first_token = TOKEN.read_text()
platform.system()
ssl.RAND_bytes(8)
own, chosen = random.Random(), random.Random(42)
os.environ["SET_BY_PROGRAM"] = "mine"


def variables():
    return dict(os.environ)


def draw():
    return {
        "random": random.random(),
        "own generator": own.random(),
        "uuid": str(uuid.uuid4()),
        "openssl": ssl.RAND_bytes(8).hex(),
    }


def draw_chosen():
    return chosen.random()


def node():
    return platform.node()


def customised():
    return sys.modules["sitecustomize"].__file__


def in_worker(name):
    return pool.apply(globals()[name])


pool = multiprocessing.get_context("fork").Pool(1)
serve(variables, draw, draw_chosen, node, customised, in_worker)
