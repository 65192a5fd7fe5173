"""The `openai` package against Baton's HTTP port. Usage: openai_sdk.py [BASE_URL]"""

import sys
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel


class Capital(BaseModel):
    city: Literal["Paris", "Rome", "Tokyo"]


base_url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
question = "What is the capital of France?"

with OpenAI(base_url=base_url, api_key="unused", timeout=60) as client:
    model = client.models.list().data[0].id

    # Leaving the block early would cancel the request.
    with client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": question}], temperature=0, max_tokens=32, stream=True
    ) as stream:
        for chunk in stream:
            print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()

    completion = client.chat.completions.parse(
        model=model, messages=[{"role": "user", "content": question}], temperature=0, response_format=Capital
    )
    print(completion.choices[0].message.parsed)
