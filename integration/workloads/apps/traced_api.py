"""A FastAPI application that shows the ids that its libraries made for this process."""

import os

import bson
import psutil
import sentry_sdk
from fastapi import FastAPI
from opentelemetry import trace

sentry_sdk.init(os.environ["SENTRY_DSN"])
with trace.get_tracer("start-up").start_as_current_span("load"):
    sentry_sdk.capture_message("loaded")
trace.get_tracer_provider().force_flush()
sentry_sdk.flush()
app, process, first_id = FastAPI(), psutil.Process(), bson.ObjectId()


@app.get("/double")
def double(number: int):
    return 2 * number


@app.get("/ids")
def ids():
    assert process.is_running()
    resource = trace.get_tracer_provider().resource.attributes
    return {
        "trace": str(trace.get_current_span().get_span_context().trace_id),
        "instance": resource["service.instance.id"],
        "pod": resource["k8s.pod.name"],
        "server": sentry_sdk.get_client().options["server_name"],
        # What follows its time.
        "object": str(bson.ObjectId())[8:18],
    }
