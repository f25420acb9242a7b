"""Providers other than the CPU, on a bundle for the CPU: right tokens, or a refusal."""

import pytest
from running import greedy

from lora_graph.errors import InputError, VerificationError
from lora_graph.runtime import load
from lora_graph.runtime.cache.pool import Pool
from lora_graph.runtime.execute import gpus, providers

OTHER = "azure"  # The stock wheel has it, and it leaves all of our nodes to the CPU.


@pytest.mark.parametrize("name", [gpus.CUDA, gpus.WEBGPU])
def test_a_gpu_refuses_a_bundle_for_the_cpu(llama, monkeypatch, name):
    monkeypatch.setattr(providers.ort, "get_available_providers", lambda: [name, providers.CPU])
    with pytest.raises(InputError, match="--target gpu"):
        load(llama.bundle, provider=name.removesuffix("ExecutionProvider").lower())


def test_any_other_installed_provider_still_runs(llama):
    with load(llama.bundle, threads=1, provider=OTHER) as model:
        assert model.generate([[5, 6, 7]], 6, ignore_eos=True) == [greedy(llama.base, [5, 6, 7], 6)]


def test_a_provider_that_loses_the_cache_is_refused(llama, monkeypatch):
    bind = Pool.bind

    def writing_elsewhere(pool, *rows):
        pasts, presents = bind(pool, *rows)
        return pasts, {name: array.copy() for name, array in presents.items()}

    monkeypatch.setattr(Pool, "bind", writing_elsewhere)
    with pytest.raises(VerificationError, match="AzureExecutionProvider"):
        load(llama.bundle, threads=1, provider=OTHER)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"provider": "cuda"}, "onnxruntime-gpu"),
        ({"provider": "no.such"}, "no provider"),
        ({"provider_options": {"device_id": 1}}, "CPU takes no provider options"),
        ({"provider": OTHER, "provider_options": ["a=b"]}, "dict"),
    ],
)
def test_bad_choices_are_refused(llama, monkeypatch, options, cause):
    installed = ["AzureExecutionProvider", providers.CPU]
    monkeypatch.setattr(providers.ort, "get_available_providers", lambda: installed)
    with pytest.raises(InputError, match=cause):
        load(llama.bundle, **options)
