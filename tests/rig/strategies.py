from collections import Counter

from hypothesis import strategies as st

few_tokens = st.integers(0, 4)
any_tokens = st.one_of(few_tokens, st.integers(0, 40), st.sampled_from([2**16, 2**21 - 1]))
# Around each boundary of the packed form, and of int32.
any_counts = st.one_of(st.integers(1, 4), st.sampled_from([15, 16, 2047, 2048, 2**22, 2**31 - 1]))


def caches(orders=(1, 2, 3, 4), tokens=any_tokens, counts=any_counts):
    keys = st.sampled_from(orders).flatmap(lambda order: st.tuples(*[tokens] * order))
    followers = st.dictionaries(tokens, counts, min_size=1, max_size=14).map(Counter)
    return st.dictionaries(keys, followers, max_size=30)


def texts(tokens=few_tokens, max_size=60):
    """Token lists: random ones, and ones that repeat a phrase."""
    phrase = st.lists(tokens, min_size=1, max_size=6)
    repeating = st.lists(phrase, min_size=1, max_size=3).flatmap(
        lambda phrases: st.lists(st.sampled_from(phrases), max_size=max_size // 4)
    )
    return st.lists(tokens, max_size=max_size) | repeating.map(
        lambda parts: [t for p in parts for t in p]
    )
