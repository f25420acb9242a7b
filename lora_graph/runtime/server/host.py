"""Run the server: uvicorn on rank 0, the service on every rank, and a clean end for both."""

import logging
import signal
import socket
import sys
from concurrent.futures import Future, ThreadPoolExecutor

import uvicorn

from lora_graph.errors import InputError, RankError
from lora_graph.runtime.api import Model
from lora_graph.runtime.server.app import Api, Settings
from lora_graph.runtime.server.service import Service


def claim_address(host: str, port: int) -> socket.socket:
    """Bind without listening, so that a taken port is refused before the model is loaded."""
    if not 0 <= port <= 65535:
        raise InputError(f"There is no port {port}. Choose from 1 to 65535, or 0 for a free one.")
    try:
        *kind, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(*kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {host} port {port} ({error}). Choose another --host or --port."
        ) from error
    return listener


def serve(model: Model, listener: socket.socket | None, settings: Settings) -> None:
    """Until SIGTERM or Ctrl-C, after which the requests in flight finish. Rank 0 has `listener`."""
    service = Service(model)
    with model.transport.together():
        api = Api(service, settings)

    # uvicorn catches these first, and passes them on once it has drained.
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(n, lambda *_: setattr(service, "signalled", True)) for n in numbers]
    try:
        if listener is None:
            service.run()
            return
        with model.transport.in_step(), ThreadPoolExecutor(1) as thread:
            loop = thread.submit(service.run)
            server = Server(api, service, loop)
            try:
                server.run([listener])
            finally:
                service.close()
            loop.result()
            if server.force_exit:  # A second Ctrl-C drops the requests in flight.
                raise KeyboardInterrupt
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
    if not service.signalled:
        raise RankError(f"rank {service.signalled_ranks[0]} was told to stop, so all ranks did.")


class Server(uvicorn.Server):
    def __init__(self, api: Api, service: Service, loop: Future) -> None:
        # Clients keep a connection for 5 s. A server that closed it as early would race with them.
        config = uvicorn.Config(
            api.app, log_level="warning", lifespan="off", ws="none", timeout_keep_alive=75
        )
        super().__init__(config)
        self._service, self._loop = service, loop
        logging.getLogger("uvicorn.error").addFilter(lambda _: not self.force_exit)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or []:
            host, port = listener.getsockname()[:2]
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
            print(
                f"Serving {self._service.model.bundle.path} at {url}", file=sys.stderr, flush=True
            )

    async def on_tick(self, counter: int) -> bool:
        self.force_exit |= self._loop.done()  # Nothing would finish the requests in flight.
        told = self._service.signalled or bool(self._service.signalled_ranks)
        return await super().on_tick(counter) or told or self.force_exit
