"""wire.py BUCKET PREFIX: seconds to download those objects and drop them. Runs inside the node."""

import sys
import time

import boto3

from warmpod.linux import parallel

BUCKET, client = sys.argv[1], boto3.client("s3")


def download(item):
    for _ in client.get_object(Bucket=BUCKET, Key=item["Key"])["Body"].iter_chunks(1 << 20):
        pass


started = time.perf_counter()
parallel.each(download, client.list_objects_v2(Bucket=BUCKET, Prefix=sys.argv[2])["Contents"], 8)
print(time.perf_counter() - started)
