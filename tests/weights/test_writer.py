import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import xxhash

from lora_graph.weights import read as reading
from lora_graph.weights import writer
from lora_graph.weights.read import read
from lora_graph.weights.recipes import Folded, Parameter, Stored, Update, Values, select
from lora_graph.weights.storage import ALIGNMENT, plan
from lora_graph.weights.writer import write, write_stamp


@pytest.fixture
def weight(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_VALUES", 64)
    torch.manual_seed(0)
    torch.randn(48, 24).numpy().tofile(tmp_path / "source")
    update = Update(Values(torch.randn(48, 2)), Values(torch.randn(2, 24)), 2.0)
    return Folded(Stored(tmp_path / "source", 0, (48, 24), torch.float32), update)


def split(weight, dim, ranks, folder):
    pieces = torch.arange(weight.shape[dim]).tensor_split(ranks)
    return {
        folder / f"rank{rank}": plan({"w": select(Parameter("w", weight), dim, piece)})
        for rank, piece in enumerate(pieces)
    }


@pytest.mark.parametrize("dim", [0, 1])
def test_each_rank_gets_its_values_and_their_checksums(weight, dim, tmp_path):
    files = split(weight, dim, 5, tmp_path)
    expected = read(weight).tensor_split(5, dim)
    for (path, [entry]), values in zip(write(files).items(), expected, strict=True):
        write_stamp(path, "a stamp")
        content = path.read_bytes()
        data = bytearray(content[entry.offset : entry.offset + entry.size])
        assert content.startswith(b"a stamp\n")
        assert len(content) == files[path].size
        assert xxhash.xxh3_64_hexdigest(data) == entry.checksum
        torch.testing.assert_close(torch.frombuffer(data, dtype=torch.float32), values.flatten())


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("ranks", [2, 7])
def test_a_source_is_read_once_at_any_rank_count(weight, dim, ranks, tmp_path, monkeypatch):
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    write(split(weight, dim, ranks, tmp_path))
    assert sum(counts) == 48 * 24 * 4


def test_tied_weights_are_stored_once_and_aligned(weight):
    flag = Values(torch.tensor(True))
    laid = plan({"flag": flag, "a": Parameter("a", weight), "b": Parameter("b", weight)})
    assert laid.stored == ("flag", "a")
    assert laid.offsets["a"] == laid.offsets["b"]
    assert laid.offsets["a"][0] % ALIGNMENT == 0
    assert laid.size == laid.offsets["a"][0] + 48 * 24 * 4


def test_an_interrupt_stops_the_writer_within_a_block(weight, tmp_path, monkeypatch):
    stopped, writes = threading.Event(), []

    def interrupt(futures):
        raise KeyboardInterrupt

    def shut_down(pool, shutdown=ThreadPoolExecutor.shutdown, **options):
        stopped.set()
        shutdown(pool, **options)

    monkeypatch.setattr(writer, "as_completed", interrupt)
    monkeypatch.setattr(ThreadPoolExecutor, "shutdown", shut_down)
    monkeypatch.setattr(writer, "_write_at", lambda *_: writes.append(stopped.wait(10)))
    with pytest.raises(KeyboardInterrupt):
        write(split(weight, 0, 1, tmp_path))
    assert len(writes) <= 1


def test_a_full_disk_stops_the_writer(weight, tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    threads = torch.get_num_threads()
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(OSError, match="No space"):
        write(split(weight, 0, 2, tmp_path))
    assert torch.get_num_threads() == threads
