import runpy
from pathlib import Path

from running import greedy

EXAMPLE = Path(__file__).parents[2] / "examples/plain_onnxruntime.py"


def test_the_example_generates_with_onnxruntime_and_the_manifest_alone(llama, monkeypatch, capsys):
    assert "lora_graph" not in EXAMPLE.read_text()
    monkeypatch.setattr("sys.argv", [str(EXAMPLE), str(llama.bundle), "5", "6", "7"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    tokens = list(map(int, capsys.readouterr().out.split()))
    assert len(tokens) > 1
    assert tokens == greedy(llama.base, [5, 6, 7], len(tokens))
