"""Has the model call a function, and gives it the result. Usage: tool_call.py [ADDRESS]"""

import json
import sys

from baton_client import Client, Message, Tool

DEGREES = {"Paris": 18, "Tokyo": 23}
TEMPERATURE = Tool(
    name="temperature",
    description="The temperature in a city now.",
    parameters={
        "type": "object",
        "properties": {"city": {"enum": list(DEGREES)}},
        "required": ["city"],
        "additionalProperties": False,
    },
)

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
messages = [Message(role="user", content="How warm is it in Tokyo?")]

with Client(address) as baton:
    # A small model has to be told to call; a larger one can be left to decide.
    reply = baton.generate(messages, tools=[TEMPERATURE], tool_choice={"name": "temperature"}, temperature=0)
    messages.append(reply.choices[0].message)
    for call in reply.choices[0].tool_calls:
        city = json.loads(call.arguments)["city"]
        print(f"{call.name}({city})")
        messages.append(Message(role="tool", tool_call_id=call.id, content=f"It is {DEGREES[city]} °C in {city}."))
    # SmolLM2 does little more with a result than repeat it.
    print(baton.generate(messages, tools=[TEMPERATURE], max_tokens=24, temperature=0).text)
