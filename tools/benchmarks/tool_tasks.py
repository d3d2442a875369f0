"""Thirty model-written tasks for an agent: ten that need no tool call, ten that need one, and ten that need two.

The tasks share two lists of tools, so that a server can reuse their prefixes. `tool_loops.py` plays them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

Json = dict[str, Any]


class Call(NamedTuple):
    """A call that a task needs, and the result that the tool gives for it."""

    name: str
    arguments: Json
    result: Json


class Task(NamedTuple):
    """A request, the calls that it needs in any order, and words that the final answer must hold."""

    request: str
    calls: Sequence[Call]
    answer: Sequence[str]


class TaskSet(NamedTuple):
    tools: list[Json]
    tasks: list[Task]


def tool(name: str, description: str, /, **arguments: Json) -> Json:
    """A tool in OpenAI's form, all of whose arguments are required."""
    parameters = {"type": "object", "properties": arguments, "required": list(arguments)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _weather(city: str, celsius: int) -> Call:
    return Call("get_weather", {"city": city}, {"city": city, "celsius": celsius})


def _convert(amount: int, source: str, target: str, converted: int) -> Call:
    arguments = {"amount": amount, "source": source, "target": target}
    return Call("convert_currency", arguments, {"amount": converted, "currency": target})


def _flight(number: str, destination: str, gate: str) -> Call:
    return Call("get_flight", {"number": number}, {"number": number, "destination": destination, "gate": gate})


def _order(order_id: int, product: str, status: str) -> Call:
    return Call("get_order", {"order_id": order_id}, {"order_id": order_id, "product": product, "status": status})


def _stock(product: str, count: int) -> Call:
    return Call("count_stock", {"product": product}, {"product": product, "in_stock": count})


def _ticket(order_id: int, priority: str, number: int) -> Call:
    return Call("open_ticket", {"order_id": order_id, "priority": priority}, {"ticket_number": number})


_TEXT = {"type": "string"}
_CURRENCY = {"type": "string", "description": "A code such as USD"}
_INTEGER = {"type": "integer"}

_TRAVEL = TaskSet(
    [
        tool("get_weather", "Get the current temperature in a city.", city=_TEXT),
        tool("convert_currency", "Convert money.", amount={"type": "number"}, source=_CURRENCY, target=_CURRENCY),
        tool("get_flight", "Get a flight's destination and gate.", number=_TEXT),
    ],
    [
        Task("Say hello.", [], ["hello"]),
        Task("What is the capital of Italy?", [], ["Rome"]),
        Task("What is 12 plus 7?", [], ["19"]),
        Task("How do you say 'thank you' in Spanish?", [], ["gracias"]),
        Task("Which currency is used in Japan?", [], ["yen"]),
        Task("What is the weather in Paris?", [_weather("Paris", 18)], ["18"]),
        Task("Is it cold in Oslo right now? Tell me the temperature.", [_weather("Oslo", 3)], ["3"]),
        Task("Convert 50 USD to EUR.", [_convert(50, "USD", "EUR", 46)], ["46"]),
        Task("I have 200 GBP. How much is that in CHF?", [_convert(200, "GBP", "CHF", 227)], ["227"]),
        Task("Which gate does flight LH438 leave from?", [_flight("LH438", "Dallas", "B22")], ["B22"]),
        Task("How warm is it in Cairo and in Lima?", [_weather("Cairo", 34), _weather("Lima", 21)], ["34", "21"]),
        Task(
            "Tell me the gates of the flights BA117 and AF006.",
            [_flight("BA117", "New York", "C61"), _flight("AF006", "Boston", "K45")],
            ["C61", "K45"],
        ),
        Task(
            "Get the weather in Tokyo, and convert 5 USD to JPY.",
            [_weather("Tokyo", 26), _convert(5, "USD", "JPY", 745)],
            ["26", "745"],
        ),
        Task(
            "Find where flight IB312 goes, and then tell me the temperature there.",
            [_flight("IB312", "Lisbon", "H9"), _weather("Lisbon", 23)],
            ["23"],
        ),
        Task(
            "Convert 80 EUR to USD, and also to GBP.",
            [_convert(80, "EUR", "USD", 87), _convert(80, "EUR", "GBP", 68)],
            ["87", "68"],
        ),
    ],
)

_SHOP = TaskSet(
    [
        tool("get_order", "Get an order's product and status.", order_id=_INTEGER),
        tool("count_stock", "Count how many of a product are in stock.", product=_TEXT),
        tool("open_ticket", "Open a support ticket.", order_id=_INTEGER, priority=_TEXT | {"enum": ["low", "high"]}),
    ],
    [
        Task("Good morning! Please wish me a good morning too.", [], ["morning"]),
        Task("What is the opposite of 'cheap'?", [], ["expensive"]),
        Task("Which planet is closest to the sun?", [], ["Mercury"]),
        Task("Correct the spelling of 'recieve'.", [], ["receive"]),
        Task("My name is Greta, and I like your shop. What is my name?", [], ["Greta"]),
        Task("What is the status of order 4417?", [_order(4417, "kettle", "shipped")], ["shipped"]),
        Task("Which product did I buy in order 902?", [_order(902, "umbrella", "paid")], ["umbrella"]),
        Task("How many of the product 'lamp' are in stock?", [_stock("lamp", 37)], ["37"]),
        Task("Check the stock of rice.", [_stock("rice", 140)], ["140"]),
        Task("Open a high priority ticket for order 88, and tell me its number.", [_ticket(88, "high", 561)], ["561"]),
        Task(
            "What is the status of the orders 310 and 311?",
            [_order(310, "chair", "delivered"), _order(311, "desk", "delayed")],
            ["delivered", "delayed"],
        ),
        Task("How much tea and how much coffee is in stock?", [_stock("tea", 52), _stock("coffee", 19)], ["52", "19"]),
        Task(
            "Look up the product of order 75, and then count how many of it are in stock.",
            [_order(75, "toaster", "paid"), _stock("toaster", 14)],
            ["14"],
        ),
        Task(
            "Tell me the status of order 640, and the stock of soap.",
            [_order(640, "towel", "returned"), _stock("soap", 93)],
            ["returned", "93"],
        ),
        Task(
            "Check order 128. If it is lost, open a low priority ticket for it and tell me the number.",
            [_order(128, "mirror", "lost"), _ticket(128, "low", 774)],
            ["774"],
        ),
    ],
)

TASK_SETS = [_TRAVEL, _SHOP]
