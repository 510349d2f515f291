"""Validation metrics that no loss gives."""

import numpy as np

from suite.batch.groups import Array, Example, text_numbers
from suite.common.metrics import Mean, Metrics

_QUERIES_AT_ONCE = 256


def pass_rates(passed: Array) -> Metrics:
    """pass@1 and pass@k, from [prompts, k] flags."""
    return {"pass@1": Mean.of(passed.mean(axis=1)), f"pass@{passed.shape[1]}": Mean.of(passed.any(axis=1))}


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
