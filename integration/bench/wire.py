"""wire.py BUCKET PREFIX: seconds to download those objects and drop them. Runs inside the node."""

import sys
import time

import obstore
from obstore.store import S3Store

from warmpod.linux import parallel
from warmpod.transfer.backends import credentials

# Without a key and an endpoint, the library would look for a cloud.
profile = credentials.aws_profile()
store = S3Store(
    sys.argv[1],
    access_key_id=profile["access_key_id"],
    secret_access_key=profile["secret_access_key"],
    endpoint=profile["endpoint_url"],
    client_options={"allow_http": True, "timeout": "10m"},
)


def download(item):
    for _ in obstore.get(store, item["path"]).stream(1 << 20):
        pass


started = time.perf_counter()
parallel.each(download, obstore.list(store, sys.argv[2]).collect(), 8)
print(time.perf_counter() - started)
