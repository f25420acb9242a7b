"""The engines behind `processes.Worker`: python engines.py ENGINE FOLDER OPTIONS

Each line of input is a call, and each line of output its answer. An engine imports its library
itself, since OpenVINO's environment has no other.

`generate` gives the seconds to the first token, and the seconds in all. It is greedy, and goes past
stop tokens. `logits` saves those of each prompt's every place.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

CORES = len(os.sched_getaffinity(0))


class Ours:
    def __init__(self):
        from lora_graph.runtime import load

        self.open = load

    def load(self, folder, **options):
        self.model = self.open(folder, **options)

    def generate(self, prompts, count, speculate=False, adapters=None):
        options = {"max_new_tokens": count, "ignore_eos": True, "speculate": speculate}
        start = time.perf_counter()
        if len(prompts) == 1 or adapters:
            streams = [
                self.model.stream(prompt, adapter=adapter, **options)
                for prompt, adapter in zip(prompts, adapters or [None], strict=True)
            ]
            times = [time.perf_counter() - start for pieces in _together(streams) for _ in pieces]
            return times[0], times[-1]
        self.model.generate(prompts, **options)
        return None, time.perf_counter() - start

    def logits(self, prompts, file):
        np.save(file, [self.model.run({"input_ids": [ids]})["logits"][0] for ids in prompts])


def _together(streams):
    """A stream joins the batch when it is first read, so each gets a thread."""
    if len(streams) == 1:
        return streams
    with ThreadPoolExecutor(len(streams)) as pool:
        return list(pool.map(list, streams))


class Genai:
    def __init__(self):
        import onnxruntime_genai

        self.genai = onnxruntime_genai

    def load(self, folder):
        config = self.genai.Config(folder)
        threads = {"session_options": {"intra_op_num_threads": CORES}}
        config.overlay(json.dumps({"model": {"decoder": threads}}))
        self.model = self.genai.Model(config)

    def _start(self, prompts, count):
        params, length = self.genai.GeneratorParams(self.model), len(prompts[0]) + count
        params.set_search_options(
            do_sample=False, batch_size=len(prompts), min_length=length, max_length=length
        )
        generator = self.genai.Generator(self.model, params)
        generator.append_tokens(np.array(prompts, np.int32))
        return generator

    def generate(self, prompts, count):
        start, times = time.perf_counter(), []
        generator = self._start(prompts, count)
        for _ in range(count):
            generator.generate_next_token()
            times.append(time.perf_counter() - start)
        return times[0], times[-1]

    def logits(self, prompts, file):
        np.save(file, [self._start([ids], 1).get_output("logits")[0] for ids in prompts])


class OpenVino:
    def __init__(self):
        import openvino
        import openvino_genai

        self.ov, self.genai = openvino, openvino_genai

    def load(self, folder, **properties):
        self.pipeline = self.genai.LLMPipeline(folder, "CPU", **properties)

    def generate(self, prompts, count, **settings):
        config = self.genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, **settings)
        ids = np.array(prompts, np.int64)
        inputs = self.genai.TokenizedInputs(self.ov.Tensor(ids), self.ov.Tensor(np.ones_like(ids)))
        start = time.perf_counter()
        result = self.pipeline.generate(inputs, config)
        seconds = time.perf_counter() - start
        if any(len(tokens) != count for tokens in result.tokens):
            raise AssertionError("OpenVINO stopped early.")
        return result.perf_metrics.get_ttft().mean / 1e3, seconds


class OpenVinoModel(OpenVino):
    """The model without its pipeline, which gives no logits."""

    def load(self, folder):
        self.model = self.ov.compile_model(f"{folder}/openvino_model.xml", "CPU")

    def logits(self, prompts, file):
        def run(ids):
            places, beam = np.arange(ids.shape[1])[None], np.zeros(1, np.int32)
            feeds = {"attention_mask": np.ones_like(ids), "position_ids": places, "beam_idx": beam}
            return self.model.create_infer_request().infer({"input_ids": ids, **feeds})["logits"][0]

        np.save(file, [run(np.array([ids])) for ids in prompts])


def _bare():
    from bare import Bare

    return Bare()


ENGINES = {
    "ours": Ours,
    "bare": _bare,
    "genai": Genai,
    "openvino": OpenVino,
    "openvino-model": OpenVinoModel,
}


def _shared_calls(world):
    """Rank 0's input, on every rank. A rank that waits inside MPI would spin on its core."""
    while True:
        line = sys.stdin.readline() if world.rank == 0 else None
        arrival = world.Ibarrier()
        while not arrival.Test():
            time.sleep(0.005)
        if not (line := world.bcast(line)):
            return
        world.Barrier()
        yield line


def main(name, folder, options):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print too
    engine, options, calls = ENGINES[name](), json.loads(options), sys.stdin
    start = time.perf_counter()
    engine.load(folder, **options)
    seconds = time.perf_counter() - start
    if options.get("transport") == "mpi":
        from mpi4py.MPI import COMM_WORLD

        calls = _shared_calls(COMM_WORLD)
        answers = sys.stderr if COMM_WORLD.rank else answers
    print(json.dumps(seconds), file=answers, flush=True)
    for method, arguments, keywords in map(json.loads, calls):
        print(json.dumps(getattr(engine, method)(*arguments, **keywords)), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
