"""ztunnel.py PID: stands in for the proxy of Istio's ambient mode. It runs on the node.

Like the real one, it has sockets in the network of that process's pod, and is in no container.
"""

import asyncio
import os
import socket
import sys

TUNNEL, OUTBOUND, MARK, PEER = 15008, 15001, 0x539, "10.87.0.1"
PING = b"encrypted"
pings = []


async def connect(address, port):
    line = socket.socket()
    line.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, MARK)
    line.setblocking(False)
    await asyncio.get_running_loop().sock_connect(line, (address, port))
    return await asyncio.open_connection(sock=line)


async def echo(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)


async def inbound(reader, writer):
    """A request goes on to the server over loopback. Anything else is a ping."""
    data = await reader.read(65536)
    if data.startswith(b"GET"):
        answers, requests = await connect("127.0.0.1", 8000)
        requests.write(data)
        while data := await answers.read(65536):
            writer.write(data)
    writer.write(data)
    writer.close()


async def keep_alive(reader, writer):
    while True:
        writer.write(PING)
        await reader.read(65536)
        await asyncio.sleep(0.2)


async def outbound(reader, writer):
    """The connection to the peer's tunnel stays open, and is pinged."""
    size = len(await reader.read(65536))
    answers, tunnel = await connect(PEER, TUNNEL)
    tunnel.write(bytes(size))
    pings.append(asyncio.create_task(keep_alive(answers, tunnel)))
    writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
    await reader.read()
    writer.close()


async def main():
    await asyncio.start_server(echo, PEER, TUNNEL, reuse_port=True)
    os.setns(os.open(f"/proc/{sys.argv[1]}/ns/net", os.O_RDONLY))
    await asyncio.start_server(inbound, "0.0.0.0", TUNNEL)
    await asyncio.start_server(outbound, "0.0.0.0", OUTBOUND)
    print(os.getpid(), flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
