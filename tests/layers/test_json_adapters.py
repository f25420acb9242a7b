import errno
import json
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from torch import nn

from lora_graph import InputError
from lora_graph.adapters import json_format, load_adapter, read_metadata, save_adapter
from lora_graph.nn import LoRALinear

FIELDS = {
    "version": "1.0",
    "rank": 2,
    "alpha": 8.0,
    "d_out": 3,
    "d_in": 2,
    "scale": 4.0,
    "lora_a": [1.0, 2.0, 3.0, 4.0],
    "lora_b": [0.5, -1.0, 0.0, 2.0, 0.25, 3.0],
}
TEXT = json.dumps(FIELDS, indent=2)


def changed(**fields):
    return json.dumps(FIELDS | fields)


def trained(d_in=2, d_out=3, rank=2, alpha=8, dtype=None):
    layer = LoRALinear(nn.Linear(d_in, d_out, dtype=dtype), rank, alpha)
    nn.init.normal_(layer.lora_b)
    return layer


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "layer.json"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_round_trip_is_exact(file, dtype):
    layer, x = trained(20, 30, 3, 0.1, dtype), torch.randn(4, 20, dtype=dtype)
    limits = torch.finfo(dtype)
    layer.lora_a.data[0, :2] = torch.tensor([limits.tiny / 4, -0.0], dtype=dtype)
    save_adapter(layer, str(file))
    loaded = load_adapter(layer.base, str(file))
    assert (loaded.rank, loaded.alpha, loaded.scale) == (3, 0.1, layer.scale)
    for name in ("lora_a", "lora_b"):
        ours, original = loaded.get_parameter(name), layer.get_parameter(name)
        assert torch.equal(ours.view(torch.uint8), original.view(torch.uint8))
        assert ours.requires_grad and ours.is_leaf
    assert torch.equal(loaded(x), layer(x))


def test_the_file_and_its_metadata(file):
    file.write_text(changed())
    save_adapter(load_adapter(nn.Linear(2, 3), file), file)
    assert file.read_text() == TEXT + "\n"
    header = {key: value for key, value in FIELDS.items() if not key.startswith("lora")}
    assert asdict(read_metadata(file)) == header | {"num_params": 10}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(dict(reversed(FIELDS.items()))).encode(),
        json.dumps(FIELDS, separators=(",", ":")).encode(),
        json.dumps(FIELDS, indent="\t").replace("\n", "\r\n").encode(),
        changed(alpha=8, scale=4, lora_a=[1, 2, 3, 4]).encode(),
        changed(rank=2.0, d_in=2.0).encode(),
        changed(author="é", tags=["chat"]).encode(),
        TEXT.replace("0.25", "2.5E-1").encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
    ],
    ids=["order", "compact", "crlf", "ints", "floats", "notes", "exponent", "bom", "utf-16"],
)
def test_files_as_other_programs_write_them(file, content):
    file.write_bytes(content)
    layer = load_adapter(nn.Linear(2, 3), file)
    assert layer.lora_a.tolist() == [[1, 2], [3, 4]]
    assert layer.lora_b.tolist() == [[0.5, -1], [0, 2], [0.25, 3]]
    assert layer.scale == 4


def test_a_scale_rounded_to_fp32(file):
    file.write_text(changed(rank=3, scale=2.6666667, lora_a=[0] * 6, lora_b=[0] * 9))
    assert load_adapter(nn.Linear(2, 3), file).scale == 8 / 3


REFUSED = {
    "lora_a has 3 values, not 2 × 2 = 4": changed(lora_a=[1, 2, 3]),
    "lora_b has 7 values, not 3 × 2 = 6": changed(lora_b=[0] * 7),
    "rank is 0": changed(rank=0, lora_a=[], lora_b=[]),
    "version is '2.0'": changed(version="2.0"),
    r"lora_a\.1.*finite": changed(lora_a=[1, float("nan"), 3, 4]),
    r"lora_b\.4.*finite": TEXT.replace("0.25", "1e999"),
    r"1e\+39, which is not finite in torch.float32": changed(lora_a=[1, 1e39, 3, 4]),
    r"lora_a\.0.*number": changed(lora_a=[None, 2, 3, 4]),
    r"lora_a\.2.*number": changed(lora_a=[1, 2, True, 4]),
    "alpha.*finite": changed(alpha=float("inf")),
    r"scale is 4.00001.*8.0 / 2": changed(scale=4.00001),
    "rank.*integer": changed(rank=2.5),
    "d_in.*required": TEXT.replace("d_in", "din"),
    "'rank' twice": TEXT.replace("{", '{"rank": 2,'),
    "list 'magnitude'": changed(magnitude=[1, 2, 3]),
    "Expecting": TEXT[:-20],
    "one object": "[]",
    "nested too deeply": "[" * 100_000,
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_files_are_refused(file, message):
    file.write_text(REFUSED[message])
    base = nn.Linear(2, 3)
    with pytest.raises(InputError, match=message):
        load_adapter(base, file)
    assert base.weight.requires_grad


def test_a_missing_file_a_huge_file_and_another_base(file, monkeypatch):
    with pytest.raises(InputError, match="No such file"):
        read_metadata(file)
    file.write_text(TEXT)
    with pytest.raises(InputError, match=r"\[3, 2\].*\[2, 3\]"):
        load_adapter(nn.Linear(3, 2), file)
    monkeypatch.setattr(json_format, "MAX_FILE_SIZE", 100)
    with pytest.raises(InputError, match="limit is 100"):
        read_metadata(file)


def test_several_adapters_share_one_base(file):
    base, x = nn.Linear(2, 3), torch.randn(4, 2)
    plain = base(x)
    file.write_text(TEXT)
    first, second = load_adapter(base, file), load_adapter(base, file)
    adapted = first(x)
    second.lora_b.data.zero_()
    assert first.base is second.base is base
    assert torch.equal(first(x), adapted) and not torch.equal(adapted, plain)
    assert torch.equal(second(x), plain) and torch.equal(base(x), plain)


@pytest.fixture
def model():
    return nn.Sequential(trained(), nn.Sequential(nn.Tanh(), trained(3, 4)))


def test_a_folder_adds_and_replaces_layers(model, tmp_path):
    save_adapter(model, tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["0.json", "1.1.json"]
    other = LoRALinear(model[1][1].base, 1, 1, dropout=0.5)
    fresh = nn.Sequential(model[0].base, nn.Sequential(nn.Tanh(), other)).eval()
    x = torch.randn(5, 2)
    assert load_adapter(fresh, tmp_path) is fresh
    assert torch.equal(fresh(x), model(x)) and fresh[1][1].dropout.p == 0.5


@pytest.mark.parametrize("name", ["7", "1.0", "1.1.base", "1.1"])
def test_a_folder_that_does_not_fit_changes_nothing(model, tmp_path, name):
    save_adapter(model, tmp_path)
    (tmp_path / f"{name}.json").write_text(TEXT)
    before = list(model.modules())
    with pytest.raises(InputError, match=f"{name}.json is for"):
        load_adapter(model, tmp_path)
    assert list(model.modules()) == before


def test_saving_again_leaves_no_stale_layer(model, tmp_path):
    save_adapter(model, tmp_path / "adapter")
    (tmp_path / "adapter").chmod(0o700)
    save_adapter(model[:1], tmp_path / "adapter")
    assert (tmp_path / "adapter").stat().st_mode & 0o777 == 0o700
    assert list(contents(tmp_path)) == [tmp_path / "adapter" / "0.json"]


@pytest.mark.parametrize("name", ["notes.txt", "config.json"])
def test_a_folder_with_other_files_is_not_replaced(model, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=name):
        save_adapter(model, tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


@pytest.mark.parametrize("fault", ["diverged", "write_text", "replace"])
def test_a_failed_save_keeps_the_old_adapter(model, tmp_path, monkeypatch, fault):
    save_adapter(model, tmp_path / "adapter")
    before = contents(tmp_path)
    model[1][1].lora_a.data[0, 0] = torch.nan if fault == "diverged" else 5
    if fault != "diverged":
        real = getattr(Path, fault)

        def fail_late(path, *arguments):
            if path.name in ("1.1.json", "new"):
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(path, *arguments)

        monkeypatch.setattr(Path, fault, fail_late)
    with pytest.raises(InputError, match=r"not finite|No space"):
        save_adapter(model, tmp_path / "adapter")
    assert contents(tmp_path) == before


def test_nothing_to_save_or_load(model, tmp_path):
    with pytest.raises(InputError, match="no LoRALinear"):
        save_adapter(nn.Linear(2, 2), tmp_path)
    with pytest.raises(InputError, match="is not a file"):
        save_adapter(model[0], tmp_path)
    with pytest.raises(InputError, match="holds no"):
        load_adapter(model, tmp_path)
