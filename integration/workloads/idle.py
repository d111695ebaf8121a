"""idle.py MEBIBYTES: a server with state, keep-alive connections, and slow replies."""

import asyncio
import hashlib
import json
import mmap
import os
import random
import signal
import ssl
import sys
from collections import Counter
from urllib.parse import parse_qsl, urlsplit

BLOCK, BIRTH = 1 << 20, os.urandom(8).hex()
calls = Counter()


def filled(mebibytes, flags):
    memory, noise = mmap.mmap(-1, mebibytes * BLOCK, flags), os.urandom(BLOCK)
    for _ in range(mebibytes):
        memory.write(noise.translate(bytes(random.sample(range(256), 256))))
    return memory


private, shared = filled(int(sys.argv[1]), mmap.MAP_PRIVATE), filled(4, mmap.MAP_SHARED)


async def answer(path, query, writer):
    calls[path] += 1
    if path == "/change":
        for offset in range(5, len(private), 3 * BLOCK):
            private[offset : offset + 8] = os.urandom(8)
        private[:BLOCK] = bytes(BLOCK)
    if path in ("/digest", "/change"):
        return [hashlib.sha1(memory).hexdigest() for memory in (private, shared)]
    known = {"/birth": BIRTH, "/calls": calls, "/client": writer.get_extra_info("peername")[:2]}
    return known.get(path, calls[path])


async def serve(reader, writer):
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            url = urlsplit(head.split()[1].decode())
            query = dict(parse_qsl(url.query))
            await reader.readexactly(int(query.get("body", 0)))
            if url.path == "/slow":
                await asyncio.sleep(float(query["seconds"]))
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n")
            if url.path == "/stream":
                writer.write(b"Transfer-Encoding: chunked\r\n\r\n1\r\n[\r\n")
                await asyncio.sleep(float(query["seconds"]))
                writer.write(b"1\r\n]\r\n0\r\n\r\n")
            else:
                body = json.dumps(await answer(url.path, query, writer)).encode()
                writer.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
    except (OSError, asyncio.IncompleteReadError):
        writer.close()


async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, os._exit, 0)
    await asyncio.start_server(serve, "0.0.0.0", 8000)
    await asyncio.start_server(serve, "::", 8000)
    if "CERTIFICATE" in os.environ:
        (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(os.environ["CERTIFICATE"])
        await asyncio.start_server(serve, "0.0.0.0", 8443, ssl=tls)
    await asyncio.Event().wait()


asyncio.run(main())
