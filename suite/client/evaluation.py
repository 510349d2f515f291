"""Validation metrics that no loss gives."""

import math

import numpy as np

from suite.batch.groups import Array, Example, text_numbers
from suite.common.metrics import Mean, Metrics

_QUERIES_AT_ONCE = 256


def pass_at(k: int, tries: Array, passes: Array) -> Array:
    """Per prompt, the chance that one of k samples passes, as Chen et al. (2021) estimate it. NaN with fewer tries."""
    estimates = [
        1 - math.comb(tried - passed, k) / math.comb(tried, k) if tried >= k else math.nan
        for tried, passed in zip(tries.tolist(), passes.tolist(), strict=True)
    ]
    return np.array(estimates)


def standard_error(values: Array) -> float:
    """Of the mean of those that are not NaN."""
    known = values[~np.isnan(values)]
    return float(known.std(ddof=1) / math.sqrt(len(known))) if len(known) > 1 else math.nan


def retrieval_metrics(vectors: Array, examples: list[Example]) -> Metrics:
    """MRR and recall, where each query searches all the rows' documents. `vectors` has a row per sequence."""
    ranks = retrieval_ranks(vectors, examples)
    return {"mrr": Mean.of(1 / ranks), **{f"recall@{k}": Mean.of(ranks <= k) for k in (1, 5, 10)}}


def retrieval_ranks(vectors: Array, examples: list[Example]) -> Array:
    """The place of each query's positive among the distinct documents. A tie counts against it."""
    groups = [example.group for example in examples]
    texts = text_numbers(groups)
    queries = np.cumsum([0, *(len(group.branches) for group in groups)])[:-1]
    documents = np.delete(np.arange(len(texts)), queries)
    numbers, first = np.unique(texts[documents], return_index=True)
    corpus = vectors[documents[first]]
    matched = queries[[not example.labels or example.labels[0] >= 0.5 for example in examples]]
    ranks = [np.zeros(0)]
    for start in range(0, len(matched), _QUERIES_AT_ONCE):
        chunk = matched[start : start + _QUERIES_AT_ONCE]
        scores = vectors[chunk] @ corpus.T
        positives = np.searchsorted(numbers, texts[chunk + 1])
        positive_scores = scores[np.arange(len(chunk)), positives]
        ranks.append((scores >= positive_scores[:, None]).sum(1))
    return np.concatenate(ranks)
