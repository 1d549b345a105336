"""An OpenAI-compatible server whose delays and faults are known."""

import asyncio
import contextlib
import json
import resource
import threading
from dataclasses import dataclass, field


@dataclass
class KnownServer:
    first_token_s: float = 0
    gap_s: float = 0
    stall_s: float = 0  # An extra delay before the third token.
    slots: int = 100_000  # How many requests it works on at once.
    gathers: int = 0  # It answers nobody until so many requests have come.
    faults: list = field(default_factory=list)  # One for each of the first requests, in order.
    word: str = " w"
    bodies: list = field(default_factory=list)
    url: str = ""

    @contextlib.contextmanager
    def running(self):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
        loop = asyncio.new_event_loop()
        self._free, self._gathered = asyncio.Semaphore(self.slots), asyncio.Event()
        server = loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", backlog=4096)
        )
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield self
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            server.close()
            for task in asyncio.all_tasks(loop):
                task.cancel()
            loop.run_until_complete(asyncio.sleep(0))
            loop.close()

    async def _serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(asyncio.CancelledError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
            if head.startswith("get"):
                return writer.write(b'HTTP/1.0 200 OK\r\n\r\n{"data": [{"id": "known"}]}')
            size = int(head.split("content-length:")[1].split()[0])
            self.bodies.append(body := json.loads(await reader.readexactly(size)))
            fault = self.faults.pop(0) if self.faults else None
            if fault == "busy":
                return writer.write(b'HTTP/1.0 429 Busy\r\n\r\n{"error": {"message": "<b>later"}}')
            if len(self.bodies) >= self.gathers:
                self._gathered.set()
            await self._gathered.wait()
            async with self._free:
                return await self._stream(writer, body, fault)

    async def _stream(self, writer, body, fault):
        def send(event):
            writer.write(f"data: {json.dumps(event)}\r\n\r\n".encode())

        def choice(text, **more):
            content = {"delta": {"content": text}} if "messages" in body else {"text": text}
            return {"choices": [{"index": 0, **content, **more}]}

        clock = asyncio.get_running_loop().time
        due = clock() + self.first_token_s
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n: a comment\n\n")
        if "messages" in body:
            send({"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})
        for count in range(body["max_tokens"]):
            await asyncio.sleep(60 if fault == "hang" else due - clock())
            send(choice(self.word))
            due += self.gap_s + (self.stall_s if count == 1 else 0)
        if fault == "error":
            send({"error": {"message": "it broke"}})
        if fault is None:
            send(choice("", finish_reason="length"))
            usage = {"prompt_tokens": 10, "completion_tokens": body["max_tokens"]}
            send({"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": 4}}})
        writer.write(b"data: [DONE]\n\n")
