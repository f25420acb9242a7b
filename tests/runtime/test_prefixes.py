"""What one request may reuse of another, and what that costs in memory."""

import numpy as np
import pytest
import tiny
import torch
from running import greedy

from lora_graph.nn import gated_scan
from lora_graph.runtime import Options, load
from lora_graph.runtime.cache.kinds import Footprint
from lora_graph.runtime.cache.prefixes import Prefixes, Reuse

SYSTEM, SECRET = list(range(10, 30)), list(range(40, 56))


def ask(model, prompt, marks=(), scope="", anywhere=False):
    reuse = Reuse(scope=scope, anywhere=anywhere, marks=list(marks))
    request = model.request(prompt, Options(max_new_tokens=6, ignore_eos=True), reuse=reuse)
    model.engine.add(request)
    while model.engine.busy:
        model.advance()
    return request


@pytest.fixture
def model(llama):
    with load(llama.bundle, threads=1, prefix_cache_mb=8) as model:
        yield model


def test_a_guess_at_part_of_a_prompt_or_an_answer_shows_nothing(model):
    victim = ask(model, SYSTEM + SECRET + [5], marks=[20, 36]).tokens
    for known in range(21, 28):
        # Right or wrong, a guess gets the system's part, or what its own last one left.
        for last in (99, victim[known - 1]):
            guess = [*victim[: known - 1], last, 3]
            assert ask(model, guess, marks=[20, known]).reused == known - 1
    for known in (39, 41):
        assert ask(model, [*victim[:known], 3]).reused == 37
    assert ask(model, [*SYSTEM[:19], 3, 3]).reused == 0


def test_a_next_turn_is_cached_and_scopes_stay_apart(llama, model):
    first = ask(model, SYSTEM + SECRET + [5], marks=[20, 36]).tokens
    assert ask(model, [*first, 7], scope="other").reused == 0
    second = ask(model, [*first, 7], marks=[20, 44])
    assert second.reused == len(first) - 1
    assert second.tokens[-6:] == greedy(llama.base, [*first, 7], 6)
    assert ask(model, [*first[:36], 8, 8]).reused == 36  # as when a template drops reasoning
    ask(model, SYSTEM + SECRET, scope="team", anywhere=True)
    assert ask(model, [*SYSTEM, *SECRET[:3], 3], scope="team", anywhere=True).reused == 23


class Scanner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = torch.nn.Embedding(128, 16), torch.nn.Linear(16, 128)

    def forward(self, input_ids):
        x = self.table(input_ids)
        return self.head(gated_scan(x.sigmoid(), x))


def test_a_recurrent_state_is_reused_at_marks_and_rolled_back_after_a_wrong_guess(compiled):
    module = Scanner()
    with compiled(module, (torch.tensor(tiny.ids()),), prefix_cache_mb=1) as model:
        ask(model, SYSTEM + SECRET + [5], marks=[20, 36])
        for prompt, reused in [([*SYSTEM, 3, 4], 20), ([*SYSTEM, *SECRET, 9, 9], 36)]:
            request = ask(model, prompt, marks=[20])
            assert (request.reused, request.tokens[-6:]) == (reused, greedy(module, prompt, 6))
        # The answer follows this prompt's repeats for a while, and then parts from them.
        start = greedy(module, [1, 2, 3], 12)
        prompt, steps = [1, 2, 3, *start[:7], 99, 98, 97, 1, 2, 3], model.runner.steps
        assert model.generate([prompt] * 3, 80) == [greedy(module, prompt, 80)] * 3
        assert model.runner.steps - steps < 70


def test_recurrent_states_count_in_the_size():
    prefixes = Prefixes(Footprint(row=4000), rewinds=False, size=10_000)
    for first in range(5):
        assert prefixes.room(3) == 3
        prefixes.keep(None, [first, 1, 2], {3}, True, {"state": np.zeros(1000, np.float32)})
    assert [prefixes.find(None, [x, 1, 2, 3], True)[0] for x in range(5)] == [0, 0, 0, 3, 3]
    assert Prefixes(Footprint(row=4000), rewinds=False, size=3000).room(3) == 0
