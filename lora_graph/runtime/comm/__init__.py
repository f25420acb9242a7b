"""How a process reaches the ranks that it does not run itself."""

from lora_graph.errors import InputError
from lora_graph.runtime.comm.local import Transport

TRANSPORTS = ("local", "mpi")


def open_transport(name: str) -> Transport:
    if name not in TRANSPORTS:
        raise InputError(f"There is no transport {name!r}. Choose from {', '.join(TRANSPORTS)}.")
    if name == "local":
        return Transport()
    try:
        from lora_graph.runtime.comm.mpi import world
    except (ImportError, RuntimeError) as error:  # The second, if mpi4py finds no MPI library.
        raise InputError(
            f"The MPI transport cannot start ({str(error).splitlines()[0]}). "
            "Install what it needs with `pip install mpi4py mpich`."
        ) from error
    return world()
