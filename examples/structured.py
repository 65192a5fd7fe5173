"""Extracts JSON from several texts at once, with asyncio. Usage: structured.py [ADDRESS]"""

import asyncio
import json
import sys
from typing import Any

from baton_client import AsyncClient, Message

TEXTS = ["Our office in Paris opens on Monday.", "The parcel reached Tokyo on Friday."]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "day": {"enum": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]},
    },
    "required": ["city", "day"],
    "additionalProperties": False,
}


async def extract(baton: AsyncClient, text: str) -> Any:
    question = Message(role="user", content=f"{text}\nGive the city and the day as JSON.")
    reply = await baton.generate([question], json_schema=SCHEMA, max_tokens=64, temperature=0)
    if reply.choices[0].finish_reason != "stop":
        raise ValueError(f"the JSON was cut short: {reply.text}")
    return json.loads(reply.text)


async def main(address: str) -> None:
    async with AsyncClient(address) as baton:
        for facts in await asyncio.gather(*(extract(baton, text) for text in TEXTS)):
            print(facts["city"], facts["day"])


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"))
