from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from baton.core.request import Finish
from baton_scheduler.text.output import ChoiceText, TokenBytes
from tests.support.pieces import EOS, VOCAB_SIZE, build_tokenizer

examples = settings(max_examples=200, deadline=None, derandomize=True)


@pytest.fixture(scope="module")
def byte_level(smollm):
    return Tokenizer.from_file(str(smollm / "tokenizer.json"))


@pytest.fixture(scope="module")
def sentencepiece():
    return build_tokenizer()


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def deltas(token_bytes, ids, stops=(), finish=Finish.LENGTH):
    """The text that each token releases, up to the choice's end, and why it ended."""
    choice, texts, ending = ChoiceText(token_bytes, stops), [], None
    for count, id in enumerate(ids, 1):
        said, ending = choice.add(id, finish if count == len(ids) else None)
        texts.append(said.text)
        if ending:
            break
    return texts, ending


def spelled(*parts, stops=(), finish=Finish.LENGTH):
    return deltas(dict(enumerate(part.encode() for part in parts)), range(len(parts)), stops, finish)


def test_an_emoji_is_held_back_until_it_is_whole(tokenizer):
    ids = tokenizer.encode("🦩", add_special_tokens=False).ids
    texts, _ = deltas(TokenBytes(tokenizer), ids, finish=None)
    assert len(ids) > 1
    assert texts[-1] == "🦩"
    assert "".join(texts[:-1]).strip() == ""


@pytest.mark.parametrize("finish", [Finish.STOP, Finish.LENGTH])
def test_half_a_character_is_flushed_at_the_end(tokenizer, finish):
    ids = tokenizer.encode("🦩", add_special_tokens=False).ids[:-1] + [EOS] * (finish is Finish.STOP)
    assert "".join(deltas(TokenBytes(tokenizer), ids, finish=finish)[0]).strip() == "\ufffd"


def test_a_new_word_keeps_its_leading_space(sentencepiece):
    ids = [sentencepiece.token_to_id("▁quick"), sentencepiece.token_to_id("▁fox")]
    assert sentencepiece.decode(ids) == "quick fox"
    assert deltas(TokenBytes(sentencepiece), ids)[0] == [" quick", " fox"]


def test_control_tokens_and_ids_beyond_the_tokenizer_have_no_text(sentencepiece):
    ids = [EOS, VOCAB_SIZE - 1, sentencepiece.token_to_id("<think>")]
    assert deltas(TokenBytes(sentencepiece), ids)[0] == ["", "", "<think>"]


@examples
@given(st.lists(st.integers(0, 400) | st.integers(0, 49151), min_size=1, max_size=20))
def test_any_tokens_give_the_text_of_a_whole_decode(byte_level, ids):
    assert "".join(deltas(TokenBytes(byte_level), ids)[0]) == byte_level.decode(ids)


@examples
@given(st.text(st.sampled_from("the fox\n\ufffdé\0\xadĠ▁語🦩\u200d\U0010ffff"), min_size=1))
def test_any_text_gives_the_text_of_a_whole_decode(tokenizer, text):
    prompt, ids = (tokenizer.encode(part, add_special_tokens=False).ids for part in ("the", text))
    assert "the" + "".join(deltas(TokenBytes(tokenizer), ids)[0]) == tokenizer.decode(prompt + ids)


def test_a_stop_string_over_three_tokens():
    assert spelled("a E", "N", "D b", "c", stops=["END"]) == (["a ", "", ""], Finish.STOP)


def test_a_near_miss_is_released():
    assert spelled("E", "N", "x", "EN", stops=["END"]) == (["", "", "ENx", "EN"], Finish.LENGTH)


def test_a_stop_string_in_the_last_token_wins_over_the_length():
    assert spelled("a", "b.c", stops=["."]) == (["a", "b"], Finish.STOP)


def test_a_stop_token_has_no_text_but_releases_what_was_held():
    assert spelled("EN", "D", stops=["END"], finish=Finish.STOP) == (["", "EN"], Finish.STOP)


@examples
@given(
    st.lists(st.text("ab😀", max_size=6), min_size=1, max_size=4).map("".join).filter(bool),
    st.lists(st.text("ab😀", min_size=1, max_size=4), min_size=1, max_size=3),
    st.sets(st.integers(0, 40)),
)
def test_stop_strings_however_the_bytes_are_split(text, stops, cuts):
    data = text.encode()
    edges = sorted({0, len(data)} | {cut for cut in cuts if cut < len(data)})
    texts, ending = deltas({end: data[start:end] for start, end in pairwise(edges)}, edges[1:], stops)

    for count, end in enumerate(edges[1:], 1):
        seen, delivered = data[:end].decode(errors="ignore"), "".join(texts[:count])
        if starts := [seen.index(stop) for stop in stops if stop in seen]:
            assert (delivered, len(texts), ending) == (seen[: min(starts)], count, Finish.STOP)
            return
        undecided = [i for i in range(len(seen)) if any(stop.startswith(seen[i:]) for stop in stops)]
        assert delivered == (seen[: undecided[0]] if undecided and end < len(data) else seen)
    assert ending is Finish.LENGTH
