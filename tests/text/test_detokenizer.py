"""Seeded property tests: however tokens or text are cut, the result is the whole one."""

import random

from paceline.text.detokenizer import Detokenizer, StopStrings

ALPHABET = ["a", "b", " ", "  ", "\n", "é", "中", "🦜", "\ufffd", ".", "</s>", "<|im_end|>"]


def cut(sequence, rng):
    start = 0
    while start < len(sequence):
        size = rng.randint(0, 3)
        yield sequence[start : start + size]
        start += size


def streamed(table, ids, rng):
    detokenizer = Detokenizer(table)
    return "".join(map(detokenizer.decode, cut(ids, rng))) + detokenizer.decode([], final=True)


def test_text_continues_a_prompt_as_the_library_decodes_it(any_tokenizer):
    rng, pieces = random.Random(0), any_tokenizer.pieces
    prompt = any_tokenizer.encode("a")
    for _ in range(300):
        ids = any_tokenizer.encode("".join(rng.choices(ALPHABET, k=rng.randint(0, 12))))
        for table, skip in (pieces.all, False), (pieces.without_special, True):
            assert "a" + streamed(table, ids, rng) == any_tokenizer.decode(prompt + ids, skip)


def test_any_ids_at_all_decode_as_the_library_does(smollm_tokenizer):
    """Broken UTF-8 included, and ids past the tokenizer's, which a padded model can draw."""
    rng, table = random.Random(0), smollm_tokenizer.pieces.all
    every = list(range(len(smollm_tokenizer) + 8))
    assert streamed(table, every, rng) == smollm_tokenizer.decode(every)
    fragments = [i for i in every if not table[i].isascii()]
    for _ in range(1000):
        ids = rng.choices(fragments, k=rng.randint(1, 8))
        assert streamed(table, ids, rng) == smollm_tokenizer.decode(ids)


def test_a_run_of_invalid_bytes_is_not_held_back(smollm_tokenizer):
    table = smollm_tokenizer.pieces.all
    stray = next(i for i in range(300) if table[i] == b"\x80")
    detokenizer = Detokenizer(table)
    assert [detokenizer.decode([stray]) for _ in range(50)] == ["\ufffd"] * 50


def first_stop(text, stops, include):
    for end in range(len(text) + 1):
        for stop in stops:
            if text[:end].endswith(stop):
                return text[: end if include else end - len(stop)], stop
    return text, None


def test_stop_strings_match_a_plain_search():
    rng = random.Random(0)
    for _ in range(5000):
        text = "".join(rng.choices("abc", k=rng.randint(0, 16)))
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        include = rng.random() < 0.5
        finder, fed, released = StopStrings(stops, include), 0, ""
        for part in cut(text, rng):
            released += finder.push(part)
            if finder.matched:
                break
            fed += len(part)
            assert fed - len(released) < max(map(len, stops))
        assert (released + finder.flush(), finder.matched) == first_stop(text, stops, include)
