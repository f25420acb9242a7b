"""The scheduler, driven with no model. A pool of plain lists stands in for the states."""

from hypothesis import given, settings
from hypothesis import strategies as st

from lora_graph.manifest.graphs import Decoder
from lora_graph.runtime import Options
from lora_graph.runtime.cache.kinds import Footprint
from lora_graph.runtime.engine.drafters.costs import StepCosts
from lora_graph.runtime.engine.drafters.lookup import Lookup
from lora_graph.runtime.engine.request import Request
from lora_graph.runtime.engine.scheduler import PREFILL_CHUNK, Limits, Scheduler

CONTEXT = 1500


@st.composite
def limits(draw):
    cached = draw(st.sampled_from([True, True, True, False]))
    decoder = Decoder(
        ids="ids",
        logits="logits",
        cached=cached,
        ragged=cached and draw(st.booleans()),
        split_logits=False,
        refill_at=draw(st.sampled_from([[], [], [20]])),
        context=CONTEXT,
    )
    footprint = Footprint(draw(st.sampled_from([0, 5000])), 100) if cached else Footprint(pair=1)
    budget = footprint.size(1, draw(st.sampled_from([60, 700, 5000])))
    flags = draw(st.booleans()), draw(st.booleans())
    return Limits(decoder, footprint, budget, draw(st.integers(1, 6)), *flags)


ASKS = st.lists(
    st.fixed_dictionaries(
        {
            "turn": st.integers(0, 30),
            "prompt": st.sampled_from([1, 2, 7, 19, 40, 300, 600, CONTEXT - 3]),
            "answer": st.integers(1, 25),
            "copies": st.sampled_from([1, 1, 3]),
            "adapter": st.sampled_from([None, "a", "b"]),
            "cancelled": st.none() | st.integers(0, 60),
        }
    ),
    min_size=1,
    max_size=12,
)


def requests_of(number, ask, limits):
    length = min(ask["prompt"], limits.longest - 1)
    longest = min(length + ask["answer"], limits.longest, CONTEXT)
    for _ in range(ask["copies"]):
        prompt = [number, *(place % 5 for place in range(length - 1))]
        options = {"adapter": ask["adapter"], "drafters": [Lookup(prompt)]}
        family = number if ask["copies"] > 1 else None
        request = Request(prompt, Options(), longest, family=family, **options)
        request.pauses = set() if limits.rewinds or family is None else {length - 1}
        yield request


def place(scheduler, pool):
    """Returns the pool's capacity, and who was admitted."""
    placement = scheduler.place()
    for source, target, length in placement.copies:
        assert len(pool[source]) == length or scheduler.limits.rewinds
        pool[target] = pool[source][:length]
    rows, capacity = placement.shape
    assert scheduler.limits.footprint.size(rows, capacity) <= scheduler.limits.budget
    assert len(scheduler.rows) <= min(rows, scheduler.limits.max_batch)
    pool.update({row: [] for row, _ in placement.admitted})
    return capacity, [request for _, request in placement.admitted]


def run(step, pool, capacity, limits):
    decoder, width = limits.decoder, max(len(work.tokens) for work in step.rows)
    assert limits.mixes_adapters or len({work.adapter for work in step.rows}) == 1
    assert decoder.ragged or len({(work.past, len(work.tokens)) for work in step.rows}) == 1
    for row, work in enumerate(step.rows, step.first_row):
        request, known = work.request, len(work.tokens) - work.guesses
        assert work.past + width <= min(capacity, CONTEXT)
        assert known <= PREFILL_CHUNK or not decoder.cached
        assert work.past == 0 or work.past > decoder.refill_point(work.past + len(work.tokens))
        assert limits.rewinds or work.past in (0, len(pool[row]))
        held = pool[row][: work.past] + work.tokens[:known]
        assert held == request.tokens[: work.past + known]
        if len(held) == len(request.tokens):
            for guess in [*work.tokens[known:], None]:
                request.tokens.append(len(request.tokens) % 5)
                if guess != request.tokens[-1]:
                    break
                held.append(guess)
            assert len(request.tokens) <= request.max_length
            if len(request.tokens) == request.max_length:
                request.finish("length")
        pool[row], request.seen = (held, len(held)) if decoder.cached else ([], 0)


def serve(limits, asks):
    """Returns the requests in order of arrival and of admission, and every step as plain data."""
    scheduler, pool = Scheduler(limits, StepCosts.assumed("int8")), {}
    arrived, admitted, steps, cancellations = [], [], [], {}
    for turn in range(2000):
        for number, ask in enumerate(asks):
            for request in requests_of(number, ask, limits) if ask["turn"] == turn else ():
                arrived.append(request)
                scheduler.waiting.append(request)
            if ask["turn"] == turn and ask["cancelled"] is not None:
                cancellations[turn + ask["cancelled"]] = arrived[-ask["copies"]]
        if turn in cancellations:
            cancellations[turn].finish("cancelled")
        capacity, new = place(scheduler, pool)
        admitted += new
        assert scheduler.rows or not scheduler.waiting
        before = len(steps)
        for step in scheduler.steps():
            steps.append((step.first_row, [(work.past, work.tokens[:]) for work in step.rows]))
            run(step, pool, capacity, limits)
        assert len(steps) > before or len(new) == len(scheduler.rows) == 0
        if turn > 30 and not scheduler.rows:
            break
    return arrived, admitted, steps


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(limits(), ASKS)
def test_all_finish_in_turn_within_the_budget_and_every_rank_makes_the_same_steps(limits, asks):
    arrived, admitted, steps = serve(limits, asks)
    assert all(request.finish_reason for request in arrived)
    assert admitted == [request for request in arrived if request in admitted]
    assert serve(limits, asks)[2] == steps


def test_a_long_request_is_not_passed_by_a_stream_of_short_ones():
    decoder = Decoder(ids="ids", logits="logits", cached=True, ragged=True, split_logits=False)
    short = {"prompt": 7, "answer": 9, "copies": 1, "adapter": None, "cancelled": None}
    asks = [short | {"turn": turn} for turn in range(30)]
    asks.insert(4, short | {"turn": 3, "prompt": 600})
    arrived, admitted, _ = serve(Limits(decoder, Footprint(0, 1), 700, 8), asks)
    assert admitted == arrived


def test_a_family_reads_its_prompt_once():
    decoder = Decoder(ids="ids", logits="logits", cached=True, ragged=True, split_logits=False)
    ask = {"turn": 0, "prompt": 600, "answer": 1, "copies": 16, "adapter": None, "cancelled": None}
    for rewinds in (True, False):
        *_, steps = serve(Limits(decoder, Footprint(0, 1), 10**6, 16, rewinds), [ask])
        assert sum(len(tokens) for _, rows in steps for _, tokens in rows) == 600 + 15
