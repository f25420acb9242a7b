"""Which nodes of a bundle the installed onnxruntime-gpu leaves to the CPU.

    python benchmarks/gpu/cuda_placement.py [--no-device] [BUNDLE ...]

The wheel's own partitioner places each node, by its operator, version and types. Only arithmetic
on shapes may stay on the CPU; anything else gives exit status 1. With no bundle, tiny models of
each kind are exported in each precision. `--no-device` needs a C compiler and no GPU.
"""

import argparse
import ctypes
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import onnxruntime as ort

import lora_graph
from lora_graph.errors import InputError
from lora_graph.manifest.bundle import PRECISIONS, rank_folder
from lora_graph.runtime.bundle import Bundle
from lora_graph.runtime.execute.gpus import on_device
from lora_graph.runtime.execute.providers import find_provider

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from placement import misplaced

LIBRARIES = [
    "libcuda.so.1",
    "libcudart.so.13",
    "libcublas.so.13",
    "libcublasLt.so.13",
    "libcurand.so.10",
]


def stand_in_for_cuda(folder: Path) -> None:
    provider = Path(ort.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
    listed = subprocess.check_output(["nm", "-Duj", provider], text=True).split()
    calls = [name.split("@")[0] for name in listed if name.lstrip("_").startswith("cu")]
    idle = folder / "idle.c"
    idle.write_text("".join(f"__attribute__((weak)) int {x}() {{ return 0; }}\n" for x in calls))
    for name in LIBRARIES:
        sources = Path(__file__).with_name("stand_in.c"), idle
        linking = f"-Wl,-soname,{name},--default-symver"
        subprocess.run(
            ["cc", "-shared", "-fPIC", linking, *sources, "-o", folder / name], check=True
        )
        ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL)


def tiny_bundles(folder: Path) -> Iterator[Path]:
    import tiny
    import transformers

    small = {"num_hidden_layers": 1}
    hybrid = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16}
    models = {
        "built-in": None,
        "llama": tiny.model(**small),
        "gpt2": tiny.model("gpt2", **small),
        "mixtral": tiny.model("mixtral", **small),
        "qwen3.5": tiny.model("qwen3_5_text", **hybrid),
        "t5": tiny.t5(),
        "bert": tiny.model("bert", transformers.AutoModel, **small),
    }
    for name, model in models.items():
        for precision in PRECISIONS:
            out = folder / f"{name}-{precision}"
            lora_graph.compile(model, out=out, precision=precision, target="gpu", verify=False)
            yield out


def graph_files(bundle: Bundle) -> list[Path]:
    manifest = bundle.manifest
    stages = [stage for entry in manifest.entries.values() for stage in entry.schedule]
    files = [bundle.path / rank_folder(0) / bundle.file_of(x) for x in stages]
    files += [bundle.path / bundle.file_of(manifest.joined)] if manifest.joined else []
    return [*files, *bundle.path.glob("device-*.onnx")]


def check(folder: Path) -> bool:
    bundle, provider = Bundle(folder), on_device(find_provider("cuda", None), None)
    try:
        provider.check_bundle(bundle.manifest)
    except InputError as refusal:
        print(f"{folder.name}: refused at load. {refusal}")
        return True
    others = Counter()
    for file in graph_files(bundle):
        others.update(misplaced(provider, file))
    print(f"{folder.name}: on the CPU, besides arithmetic on shapes: {dict(others) or 'nothing'}")
    return not others


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundles", nargs="*", type=Path)
    parser.add_argument("--no-device", action="store_true", help="stand in for CUDA's libraries")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.no_device:
            stand_in_for_cuda(Path(folder))
        sound = [check(bundle) for bundle in args.bundles or tiny_bundles(Path(folder))]
    return 0 if all(sound) else 1


if __name__ == "__main__":
    sys.exit(main())
