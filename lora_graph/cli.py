"""The command line. Only the chosen command's module is imported."""

import argparse
import errno
import gc
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from types import FrameType

from lora_graph.errors import InputError, LoraGraphError

COMMANDS = {
    "export": "compile a model and its adapter into a verified bundle",
    "verify": "check a bundle's files and numbers",
    "refit": "make a bundle's twin for a new adapter, without compiling",
    "generate": "continue a prompt",
    "serve": "serve a bundle behind OpenAI's API",
    "inspect": "show what each rank of a bundle holds and exchanges",
}
MAY_IMPORT_TORCH = {"export", "verify", "refit"}
# M_TRIM_THRESHOLD, M_TOP_PAD (a thread's whole heap) and M_MMAP_THRESHOLD (the most that it takes)
_MALLOPT = {-1: 2**31 - 1, -2: 64 << 20, -3: 32 << 20}


class Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that whatever is half written is cleaned up, as after Ctrl-C."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Without `argv`, the process is ours to set up."""
    words = sys.argv[1:] if argv is None else list(argv)
    command = words[0] if words else ""
    if argv is None:
        _set_up_process(command)
    try:
        args = _parser(command).parse_args(words)
        status = args.run(args)
        sys.stdout.flush()
    except SystemExit as exit_:
        return int(exit_.code or 0)
    except LoraGraphError as error:
        return _fail(str(error), error.exit_status)
    except KeyboardInterrupt as stop:
        number = signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT
        return _fail("Interrupted.", 128 + number)
    except BrokenPipeError:
        _discard_stdout()
        return 128 + signal.SIGPIPE
    except OSError as error:
        if argv is None:
            _discard_stdout()
        return _fail(_explain(error), InputError.exit_status)
    except MemoryError:
        return _fail("Out of memory. Close other programs, or use a larger machine.", 1)
    except ModuleNotFoundError as error:
        return _fail(
            f"`{command}` needs {error.name}, which is not installed. Run it where lora-graph is "
            "installed with all its dependencies; a serving host has only a few.",
            InputError.exit_status,
        )
    finally:
        if argv is None:
            gc.freeze()  # Or Python walks all of torch's objects on its way out.
    return status or 0


def _parser(chosen: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lora-graph",
        description="Compile a PyTorch model and its LoRA adapter into verified, sharded ONNX.",
        epilog="Exit status: 0 done, 1 verification or a rank failed, 2 input refused.",
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if name == chosen:
            module = import_module(f"lora_graph.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


class _PrintVersion(argparse.Action):
    """argparse's own action wants the version up front, and looking it up slows every start."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"lora-graph {version('lora-graph')}")
        parser.exit()


def _set_up_process(command: str) -> None:
    signal.signal(signal.SIGTERM, _terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the locale cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    if command not in MAY_IMPORT_TORCH:
        return
    # Verifying imports torch and runs a model too, and each collection walks all that they make.
    gc.set_threshold(200_000, 50, 50)
    _keep_freed_memory()
    if not sys.warnoptions:  # PYTHONWARNINGS=default brings the libraries' warnings back.
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _keep_freed_memory() -> None:
    """Or glibc gives back each block of weights, and the next one takes its page faults anew."""
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for parameter, size in _MALLOPT.items():
            mallopt(parameter, size)


def _terminate(number: int, frame: FrameType | None) -> None:
    raise Terminated


def _explain(error: OSError) -> str:
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{cause}. Free some space, or write to another disk."
    return f"{cause}. Check the path and its permissions."


def _discard_stdout() -> None:
    """Python flushes stdout as it exits, and would meet the same error again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str, status: int) -> int:
    print(f"lora-graph: {message}", file=sys.stderr)
    return status
