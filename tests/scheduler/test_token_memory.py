import tracemalloc

from baton_scheduler import streams
from baton_scheduler.text.output import ChoiceText


def test_what_is_remembered_of_tokens_does_not_grow_with_the_vocabulary():
    token_bytes = {token_id: b" word%d" % token_id for token_id in range(30_000)}
    text = ChoiceText(token_bytes, stops=())
    tracemalloc.start()
    for token_id in token_bytes:
        text.add(streams._plain_token(token_id).id, None)
    kept_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept_bytes < 3e6
