"""Requests in each API's form, and ways to spoil them."""

from tests.rig.families import described, record
from tests.rig.servers import user

ODD_VALUES = [None, 5, "", "text", "[{}]", [], [None], ["a"], [[1]], {}, {"type": []}, True, 1.5]


def with_odd_value(value, rng):
    """Sound JSON, in which one value is of another kind."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.2:
        return rng.choice(ODD_VALUES)
    changed = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed[key] = with_odd_value(value[key], rng)
    return changed


PLACE = record(city=described("string", enum=["Oslo", "Tromsø"]), days={"enum": [1, 2]})
TOOLS = [
    {"type": "function", "function": {"name": n, "parameters": PLACE}} for n in ("rain", "sun")
]


RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
QUESTION = user("Will it rain in Oslo?")
CITY = record(city=described("string", enum=["Oslo", "Tromsø"]))
RAIN = {"name": "rain", "description": "By city.", "parameters": CITY}
FUNCTION = {"type": "function", "strict": False, **RAIN}
TOOL = {"name": "rain", "description": "By city.", "input_schema": CITY}
SCHEMA = record(wet={"type": "boolean"})
OFF, THINKS = {"type": "disabled"}, {"type": "enabled", "budget_tokens": 6}
