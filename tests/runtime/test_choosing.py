from functools import partial

import numpy as np
import pytest
import torch
import transformers

from lora_graph.runtime import Options
from lora_graph.runtime.comm.local import Transport
from lora_graph.runtime.engine.drafters.costs import StepCosts
from lora_graph.runtime.engine.drafters.lookup import Lookup
from lora_graph.runtime.engine.sampling import Candidates, Vocabulary

LOGITS = np.random.default_rng(0).normal(size=20).astype(np.float32) * 2


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1.0, 0, 1.0, 0),
        (0.5, 5, 1.0, 0),
        (2.0, 0, 0.6, 0),
        (0.7, 8, 0.9, 0),
        (1.0, 99, 0.0, 0),
        (1e-9, 0, 1.0, 0),
        (2.0, 0, 0.95, 0.3),
    ],
)
def test_samples_have_the_distribution_that_transformers_draws_from(
    monkeypatch, temperature, top_k, top_p, min_p
):
    monkeypatch.setattr("lora_graph.runtime.engine.sampling._BLOCK", 6)
    scores = torch.tensor(LOGITS[None]) / temperature
    scores = transformers.TopKLogitsWarper(top_k or 20)(None, scores)
    scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    expected = transformers.MinPLogitsWarper(min_p)(None, scores).softmax(-1)[0].numpy()
    candidates, draws = Candidates(np.arange(20), LOGITS), np.arange(2000) / 2000
    options = Options(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    places = [candidates.sample(options, draw) for draw in draws]
    shares = np.bincount(places, minlength=20) / len(draws)
    np.testing.assert_allclose(shares, expected, atol=1e-3)
    assert not shares[expected == 0].any()


class Relay(Transport):
    """Plays each process in turn; the last one sees what all have sent."""

    processes = 4

    def __init__(self):
        self.sent = []

    def gather(self, piece):
        self.sent.append(piece)
        return np.stack((self.sent * 4)[:4])


def exchanged(logits, ask):
    # The third process holds only padding, and padding may hold anything.
    parts, relay = [range(0, 2), range(2, 13), range(13, 13), range(13, 20)], Relay()
    for relay.process, part in enumerate(parts):
        vocabulary = Vocabulary(relay, parts, "logits", 20)
        own = np.append(logits[part.start : part.stop], [99.0, np.nan])
        answer = ask(vocabulary, vocabulary.columns(own))
    return answer, relay.sent[0].size


@pytest.mark.parametrize("top_k", [1, 3, 0])
def test_ranks_exchange_candidates_and_choose_as_one_process_would(top_k):
    whole = Vocabulary(Transport(), [range(20)], "logits", 20)
    options = Options(temperature=2, top_k=top_k, top_p=0.95)
    for draw in np.arange(50) / 50:
        token = whole.choose(LOGITS, options, draw)
        choose = partial(Vocabulary.choose, options=options, draw=draw)
        assert exchanged(LOGITS, choose) == (token, 2 * (top_k or 11))
        theirs = whole.logprob(LOGITS, token, top_k)
        ours, _ = exchanged(LOGITS, partial(Vocabulary.logprob, token=token, count=top_k))
        assert list(ours.top) == list(theirs.top) == np.argsort(-LOGITS)[:top_k].tolist()
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)


def test_a_tie_goes_to_the_lowest_id():
    logits = np.zeros(20, np.float32)
    logits[[4, 9, 15]] = 1
    assert exchanged(logits, partial(Vocabulary.choose, options=Options(), draw=0))[0] == 4


COSTS = StepCosts.assumed("int8")


def drafted(tokens, following):
    lookup, lengths = Lookup(tokens), []
    for token in following:
        lengths += COSTS.lengths([lookup.draft(tokens, 15)])
        tokens.append(token)
    return lookup.draft(tokens, 3), lengths


def test_drafts_grow_while_the_answer_quotes_the_prompt():
    draft, lengths = drafted(list(range(100)), range(20, 60))
    assert lengths[-1] >= 8
    assert draft.tokens == [60, 61, 62]


def test_drafts_stop_when_guesses_keep_failing():
    random = np.random.default_rng(0)  # Few distinct tokens, so there is always some match.
    _, lengths = drafted(random.integers(12, size=500).tolist(), random.integers(12, size=300))
    assert sum(lengths) * (COSTS.of(3) - COSTS.of(2)) < 0.03 * len(lengths)
