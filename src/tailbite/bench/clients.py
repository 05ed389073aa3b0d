"""The clients of the suite `server`. As a script, it shares no GIL with the server and needs no torch.

It reads the port, the number of clients and the requests as JSON, and prints the seconds and the tokens that came.
"""

import asyncio
import json
import sys
import time
from collections.abc import Iterator
from typing import Any


async def _client(port: int, bodies: Iterator[bytes]) -> int:
    """Sends one request after another, and gives the tokens of their answers."""
    tokens = 0
    for body in bodies:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
        writer.write(f"{head}Connection: close\r\n\r\n".encode() + body)
        answer = await reader.read()
        writer.close()
        lines = [line.removeprefix(b"data: ") for line in answer.splitlines() if line.startswith(b"data: ")]
        if lines[-1:] != [b"[DONE]"]:
            sys.exit(answer[-300:].decode(errors="replace"))
        tokens += json.loads(lines[-2])["usage"]["completion_tokens"]
    return tokens


async def _run(port: int, clients: int, requests: list[dict[str, Any]]) -> dict[str, float]:
    bodies = iter([json.dumps(request).encode() for request in requests])
    start = time.perf_counter()
    tokens = sum(await asyncio.gather(*(_client(port, bodies) for _ in range(clients))))
    return {"seconds": time.perf_counter() - start, "tokens": tokens}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(_run(**json.load(sys.stdin)))))
