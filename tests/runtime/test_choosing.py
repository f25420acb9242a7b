import numpy as np
import pytest
import torch
import transformers

from lora_graph.runtime.comm.local import Transport
from lora_graph.runtime.engine.drafters import TOKEN_COST, Lookup, draft_length
from lora_graph.runtime.engine.sampling import Candidates, Vocabulary

LOGITS = np.random.default_rng(0).normal(size=20).astype(np.float32) * 2


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1.0), (0.5, 5, 1.0), (2.0, 0, 0.6), (0.7, 8, 0.9), (1.0, 99, 0.0), (1e-9, 0, 1.0)],
)
def test_samples_have_the_distribution_that_transformers_draws_from(
    monkeypatch, temperature, top_k, top_p
):
    monkeypatch.setattr("lora_graph.runtime.engine.sampling._BLOCK", 6)
    scores = torch.tensor(LOGITS[None]) / temperature
    scores = transformers.TopKLogitsWarper(top_k or 20)(None, scores)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    candidates, draws = Candidates(np.arange(20), LOGITS, 0.0), np.arange(2000) / 2000
    places = [candidates.sample(temperature, top_k, top_p, draw) for draw in draws]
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


def exchanged(logits, count):
    # The third process holds only padding, and padding may hold anything.
    parts, relay = [range(0, 2), range(2, 13), range(13, 13), range(13, 20)], Relay()
    for relay.process, part in enumerate(parts):
        own = np.append(logits[part.start : part.stop], [99.0, np.nan])
        [candidates] = Vocabulary(relay, parts).candidates(own[None], count, totals=True)
    return candidates, relay.sent[0].size


@pytest.mark.parametrize("count", [1, 3, None])
def test_ranks_exchange_candidates_and_choose_as_one_process_would(count):
    [whole] = Vocabulary(Transport(), [range(20)]).candidates(LOGITS[None], count, totals=True)
    split, sent = exchanged(LOGITS, count)
    assert sent == 2 * (count or 11) + 1
    for draw in np.arange(50) / 50:
        ours, theirs = (
            c.logprob(c.sample(2.0, count or 0, 0.95, draw), count or 20) for c in (split, whole)
        )
        assert (ours.token, list(ours.top)) == (theirs.token, list(theirs.top))
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)


def test_a_tie_goes_to_the_lowest_id():
    logits = np.zeros(20, np.float32)
    logits[[4, 9, 15]] = 1
    candidates, _ = exchanged(logits, 1)
    assert candidates.ids[candidates.best()] == 4


def drafted(tokens, following):
    lookup, lengths = Lookup(tokens), []
    for token in following:
        lengths.append(draft_length([lookup.chances(99)], TOKEN_COST["int8"]))
        tokens.append(token)
        lookup.observe(token)
    return lookup, lengths


def test_drafts_grow_while_the_answer_quotes_the_prompt():
    lookup, lengths = drafted(list(range(100)), range(20, 60))
    assert lengths[-1] >= 8
    assert lookup.draft(3) == [60, 61, 62]


def test_drafts_stop_when_guesses_keep_failing():
    random = np.random.default_rng(0)  # Few distinct tokens, so there is always some match.
    _, lengths = drafted(random.integers(12, size=500).tolist(), random.integers(12, size=300))
    assert sum(lengths) * TOKEN_COST["int8"] < 0.03 * len(lengths)
