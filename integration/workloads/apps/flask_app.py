import os

import flask

app = flask.Flask(__name__)
WEIGHTS = os.urandom(1 << 20) * 64


@app.route("/health")
def health():
    return "ok"


@app.route("/worker")
def worker():
    return {"pid": os.getpid(), "weights": hash(WEIGHTS[1:])}
