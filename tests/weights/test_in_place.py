"""Replacing a bundle loses nothing: not another refit's work, and not the folder's privacy."""

import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lora_graph
from lora_graph.manifest import Manifest

ADAPTER = Path(__file__).parents[1] / "formats" / "1" / "adapter"


def test_two_refits_at_once_both_keep_their_adapters_and_the_folder_its_mode(tmp_path):
    (bundle := tmp_path / "bundle").mkdir(0o700)
    lora_graph.compile(out=bundle, verify=False)
    assert stat.S_IMODE(bundle.stat().st_mode) == 0o700
    bundle.chmod(0o2750)

    def keep(name):
        lora_graph.refit(bundle, keep_adapters={name: ADAPTER}, out=bundle, verify=False)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(keep, "abc"))
    assert sorted(Manifest.read(bundle).kept_adapters) == ["a", "b", "c"]
    assert stat.S_IMODE(bundle.stat().st_mode) == 0o2750
    assert list(tmp_path.iterdir()) == [bundle]
