"""Streams an answer under a deadline, and stops another part-way. Usage: stream.py [ADDRESS]"""

import sys

from baton_client import Client, DeadlineExceededError, Message

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"
question = [Message(role="user", content="What is the capital of France?")]

with Client(address) as baton:
    with baton.stream(question, max_tokens=32, temperature=0, timeout=60) as stream:
        print(f"request {stream.request_id}")
        for part in stream:
            print(part.text, end="", flush=True)
        reply = stream.reply()
    print(f"\n{reply.usage.output_tokens} tokens, {reply.route.prefill_worker} -> {reply.route.decode_worker}")

    # Leaving the block cancels the request.
    with baton.stream("Once upon a time", max_tokens=500, ignore_eos=True) as stream:
        print(f"left after {next(stream).text!r}")

    try:
        baton.generate("Once upon a time", max_tokens=500, ignore_eos=True, timeout=0.1)
    except DeadlineExceededError as error:
        print(f"gave up: {error}")
