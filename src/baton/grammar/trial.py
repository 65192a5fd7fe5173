"""A process that tries grammars out, and may die of one: llguidance has no time limit, and can overflow its stack.

Its arguments are the size of the vocabulary and the CPU seconds that a grammar may take. It reads a grammar a line and
answers each with the reason against it, or an empty one; both are JSON strings. SIGPROF ends it when the time is up.
"""

import json
import resource
import signal
import sys
import threading

from llguidance import LLTokenizer

from baton.grammar.matcher import GrammarError, compile_grammar, index_tokens, next_mask

STACK_BYTES = 2**20  # less than a worker's threads have, so that what passes here is safe there
TRIED_BYTES = 16  # some of llguidance's limits are met only once it reads text
END = 256


def objection(tokens: LLTokenizer, grammar: str) -> str:
    try:
        matcher = compile_grammar(tokens, grammar)
        for _ in range(TRIED_BYTES):
            allowed_bytes = int.from_bytes(next_mask(matcher)[: END // 8], "little")
            if not allowed_bytes:
                break
            matcher.consume_token(allowed_bytes.bit_length() - 1)
    except GrammarError as error:
        return str(error)
    return ""


def answer_all(vocab_size: int, cpu_s: float) -> None:
    # The model's own tokens would take a second to index. Only their number matters, as a grammar may name one.
    tokens = index_tokens([bytes([byte]) for byte in range(END)] + [b""] * max(vocab_size - END, 1), [END])
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        reason = objection(tokens, json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reason), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=answer_all, args=(int(sys.argv[1]), float(sys.argv[2]))).start()
