import pytest

from tests.backend_cpu.movement import check, refuses, strings
from tests.kit import constant, random_array, tensor

SEEDS = constant(random_array((3, 16)))


@pytest.mark.parametrize("key_bytes", [5, 7, 8, 16, 17, 32, 33, 64, 65, 128, 129, 300])
def test_projection_hashes_keys_of_any_length(key_bytes):
    check("LSH_PROJECTION", SEEDS, tensor((3, key_bytes - 4), "uint8"), out="int32", type="DENSE")


def test_sparse_projection():
    check(
        "LSH_PROJECTION", SEEDS, tensor((5, 2), "int32"), tensor((5,)), out="int32", type="SPARSE"
    )
    check("LSH_PROJECTION", tensor((2, 32)), tensor((5,), "int32"), out="int32", type="SPARSE")
    check("LSH_PROJECTION", SEEDS, strings(b"one", b"three"), out="int32", type="SPARSE")


@pytest.mark.parametrize("include_all_ngrams", [False, True])
@pytest.mark.parametrize(("size", "skip"), [(1, 0), (2, 0), (3, 2), (9, 1)])
@pytest.mark.parametrize("text", [b"the quick  brown\tfox jumps over ", b" lost a b c", b"  a b c"])
def test_skip_gram(text, size, skip, include_all_ngrams):
    options = {"ngram_size": size, "max_skip_size": skip, "include_all_ngrams": include_all_ngrams}
    check("SKIP_GRAM", strings(text), **options)


def test_skip_gram_of_a_lone_word_keeps_its_leading_space():
    check("SKIP_GRAM", strings(b" a"), ngram_size=1)


def test_skip_gram_keeps_to_the_limit(monkeypatch):
    monkeypatch.setenv("QRT_MAX_TENSOR_BYTES", "1000000")
    refuses("grams", "SKIP_GRAM", strings(b"a " * 100), ngram_size=50, max_skip_size=50)
