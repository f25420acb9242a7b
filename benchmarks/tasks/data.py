"""Two made-up tasks. A test chat shares no name, place or thing with a training chat, and half of
the test chats are phrased in ways that training never saw.
"""

import json
import random
from collections.abc import Sequence

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = 200  # the training set

Chat = list[dict[str, str]]


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


_FIRMS = _words("""
    Alder, Brightwater, Cobalt, Dunmore, Everglade, Foxglove, Granite, Harbour, Ironwood, Juniper,
    Kestrel, Larkspur, Meridian, Northgate, Oakhaven, Pinecrest, Quarry, Redfern, Silverline,
    Thistle, Umber, Vantage, Willow, Yarrow, Zephyr, Bluestone, Copperfield, Driftwood
""")
_TRADES = _words("Supplies, Labs, Trading, Foods, Works, Logistics, Studio, Partners")
_CITIES = _words("""
    Berlin, Lisbon, Nairobi, Osaka, Toronto, Buenos Aires, Helsinki, Cape Town, Krakow, San Diego,
    Mumbai, Auckland, Reykjavik, Marseille, Seoul, New Orleans, Valencia, Tallinn, Lagos, Vancouver,
    Edinburgh, Kuala Lumpur, Santiago, Rotterdam, Ankara, Perth, Hanoi, Salt Lake City
""")
_THINGS = _words("""
    ceramic mugs, steel brackets, desk lamps, cotton towels, oak shelves, printer cartridges,
    safety goggles, copper pipes, wool blankets, garden hoses, laptop stands, glass jars,
    paint rollers, folding chairs, rubber gaskets, notebooks, door hinges, coffee filters,
    extension cords, yoga mats, whiteboard markers, bicycle pumps, tea kettles, storage bins
""")
_EVENTS = _words("""
    budget review, design workshop, quarterly planning, safety briefing, product demo, team lunch,
    hiring panel, roadmap discussion, vendor call, sprint retrospective, board meeting,
    training session, launch rehearsal, audit kickoff, customer interview, office tour
""")
_LANGUAGES = _words("French, German, Japanese, Swahili, Polish, Korean, Dutch, Turkish")
_CURRENCIES = _words("USD, EUR, GBP, JPY, CHF, CAD, AUD, SEK, NOK, INR, MXN, ZAR")
_ORDERS = [
    "Hello, this is {customer}. Please send {quantity} {item} to {city} by {due}. Our reference "
    "is {reference}.",
    "Order {reference}: {customer} needs {quantity} {item}, delivered to {city} no later than "
    "{due}.",
    "We would like {quantity} {item} for our {city} office before {due}. Bill {customer} under "
    "{reference}.",
    "Could you ship {quantity} {item} to {customer} in {city}? The deadline is {due}, and the "
    "order number is {reference}.",
    "By {due} we need {quantity} {item} in {city}. Regards, {customer} (ref {reference})",
    "{customer} has asked for {quantity} {item} under order {reference}. They go to {city} on "
    "{due}.",
    "Reference {reference} covers {quantity} {item} which {customer} expects in {city} around "
    "{due}.",
    "Our warehouse at {city} is out of stock, so get us {quantity} {item} ahead of {due}; quote "
    "{reference} and invoice {customer} as usual.",
]
_CALLS = {
    "get_weather": (
        "city days",
        "What will the weather be in {city} over the next {days} days?",
        "Give me a {days} day forecast for {city}.",
        "I am going to {city} for {days} days. Will it rain?",
        "Check the outlook around {city} covering {days} days please.",
    ),
    "convert_currency": (
        "amount source target",
        "How much is {amount} {source} in {target}?",
        "Convert {amount} {source} to {target}.",
        "I have {amount} {source} and need {target}.",
        "What would {amount} {source} buy me if I swapped it for {target} today?",
    ),
    "create_event": (
        "title date city",
        "Put the {title} in my calendar for {date} in {city}.",
        "Schedule a {title} in {city} on {date}.",
        "On {date} we have the {title} in {city}. Add it.",
        "Block out {date} because the {title} takes place at our {city} site.",
    ),
    "search_flights": (
        "origin destination date",
        "Find flights from {origin} to {destination} on {date}.",
        "I need to get to {destination} from {origin} on {date}.",
        "Are there any seats on {date} from {origin} to {destination}?",
        "Leaving {origin} around {date}, how can I fly into {destination} cheaply?",
    ),
    "translate_text": (
        "text language",
        "How do you say {text} in {language}?",
        "Translate {text} into {language}.",
        "What is the {language} for {text}?",
        "I want the words {text} written out using {language} for a label.",
    ),
}


def _values(chance: random.Random, test: bool) -> dict[str, str | int]:
    def pick(words: Sequence[str]) -> str:
        return chance.choice([word for at, word in enumerate(words) if (at % 4 == 3) == test])

    day = f"2027-{chance.randint(1, 12):02}-{chance.randint(1, 28):02}"
    values: dict[str, str | int] = {
        "customer": f"{pick(_FIRMS)} {pick(_TRADES)}",
        "reference": "-".join(
            [chance.choice("ABKRT") + chance.choice("CMQXZ"), str(chance.randint(100, 99999))]
        ),
        "quantity": chance.randint(2, 500),
        "amount": chance.randint(5, 9000),
        "days": chance.randint(2, 14),
        "due": day,
        "date": day,
    }
    lists = {"item": _THINGS, "text": _THINGS, "title": _EVENTS, "language": _LANGUAGES}
    lists |= dict.fromkeys(("city", "origin", "destination"), _CITIES)
    lists |= dict.fromkeys(("source", "target"), _CURRENCIES)
    return values | {name: pick(words) for name, words in lists.items()}


def _chat(system: str, phrasings: Sequence[str], values: dict, answer: str, new: bool) -> Chat:
    seen = len(phrasings) * 3 // 4
    phrasing = random.Random(answer).choice(phrasings[seen:] if new else phrasings[:seen])
    turns = {"system": system, "user": phrasing.format(**values), "assistant": answer}
    return [{"role": role, "content": content} for role, content in turns.items()]


def extraction(chance: random.Random, test: bool, new: bool) -> Chat:
    values = _values(chance, test)
    fields = ("reference", "customer", "item", "quantity", "city", "due")
    answer = json.dumps({name: values[name] for name in fields})
    return _chat("Extract the order as JSON.", _ORDERS, values, answer, new)


def tool_call(chance: random.Random, test: bool, new: bool) -> Chat:
    values, name = _values(chance, test), chance.choice(list(_CALLS))
    fields, *phrasings = _CALLS[name]
    call = {"name": name, "arguments": {field: values[field] for field in fields.split()}}
    answer = f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
    return _chat(f"Call one of: {', '.join(_CALLS)}.", phrasings, values, answer, new)


TASKS = {"extraction": extraction, "tools": tool_call}


def chats(task: str, count: int, test: bool) -> list[Chat]:
    chance = random.Random(f"{task} {test}")
    return [TASKS[task](chance, test, test and index % 2 == 1) for index in range(count)]
