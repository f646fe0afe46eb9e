"""Recall and mean reciprocal rank, by cosine similarity over a whole set of vectors."""

from typing import NamedTuple

import numpy as np

from gacli.config.schema.tasks import IGNORED_LABEL, EmbeddingConfig
from gacli.data.splits import chunks

# A candidate this close to the match ranks above it, so that equal vectors do not score well.
TIE = 1e-6


class _Search(NamedTuple):
    """Which vectors are candidates, and which of them each query should find.

    A query matches the positive of every query in its group.
    """

    corpus: np.ndarray
    """Each candidate's index among all the vectors, taken example by example."""
    groups: np.ndarray
    positives: np.ndarray
    """An index into `corpus` for each query."""
    skipped: np.ndarray
    """For each query, the index into `corpus` of the query itself, or -1."""


def retrieval_scores(ids: np.ndarray, vectors: np.ndarray) -> dict[str, float]:
    """Rank by cosine similarity. The arguments are as for the contrastive losses."""
    kept = _has_query(ids)
    ids, vectors = ids[kept], vectors[kept].astype(np.float32, copy=False)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    columns = vectors.shape[1] if vectors.ndim == 3 else 1
    search, flat = _search(ids, columns), vectors.reshape(-1, vectors.shape[-1])
    ranks = _ranks(flat[::columns], flat[search.corpus], search)
    return _means(np.stack([ranks <= 1, ranks <= 10, 1 / ranks], axis=1))


def chance_scores(ids: np.ndarray, columns: int) -> dict[str, float]:
    """The expected scores of a random ranking, where an example has `columns` vectors."""
    search = _search(ids[_has_query(ids)], columns)
    size = len(search.corpus)
    groups = np.unique(search.groups, return_inverse=True)[1]
    matching = np.unique(groups * size + search.positives)
    is_skipping = search.skipped >= 0
    matches = np.bincount(matching // max(size, 1))[groups]
    matches -= is_skipping & np.isin(groups * size + search.skipped, matching)
    sizes = np.stack([matches, size - is_skipping], axis=1)[matches > 0]
    distinct, which = np.unique(sizes, axis=0, return_inverse=True)
    return _means(np.array([_by_chance(*one) for one in distinct]).reshape(-1, 3)[which])


def _by_chance(matches: int, candidates: int) -> tuple[float, float, float]:
    """One query's expected recall at 1 and at 10, and its expected reciprocal rank."""
    left = candidates - np.arange(candidates - matches + 1)
    none_earlier = np.cumprod([1, *(1 - matches / left[:-1])])
    first_at = none_earlier * matches / left
    return first_at[0], first_at[:10].sum(), first_at @ (1 / np.arange(1, len(left) + 1))


def _means(by_query: np.ndarray) -> dict[str, float]:
    """Name the mean of each column. With no query to score, all are NaN."""
    means = by_query.mean(axis=0) if len(by_query) else np.full(3, np.nan)
    return dict(zip(EmbeddingConfig.whole_set_metrics, map(float, means), strict=True))


def _has_query(ids: np.ndarray) -> np.ndarray:
    return ids.reshape(len(ids), -1)[:, :2].min(axis=1) != IGNORED_LABEL


def _search(ids: np.ndarray, columns: int) -> _Search:
    rows, indices = np.arange(len(ids)), np.arange(len(ids) * columns).reshape(-1, columns)
    if columns == 1:
        return _Search(rows, ids, positives=rows, skipped=rows)
    if ids.ndim == 1:
        return _Search(indices[:, 1:].T.ravel(), ids, rows, skipped=np.full(len(ids), -1))
    # The corpus holds each positive or negative once, and an anchor does not find itself.
    anchors, positives, is_present = ids[:, 0], ids[:, 1], ids[:, 1:] != IGNORED_LABEL
    distinct, first = np.unique(ids[:, 1:][is_present], return_index=True)
    is_in_corpus = np.isin(anchors, distinct) & (anchors != positives)
    return _Search(
        corpus=indices[:, 1:][is_present][first],
        groups=anchors,
        positives=np.searchsorted(distinct, positives),
        skipped=np.where(is_in_corpus, np.searchsorted(distinct, anchors), -1),
    )


def _ranks(queries: np.ndarray, corpus: np.ndarray, search: _Search) -> np.ndarray:
    """The rank of the best match, for each query that has one."""
    ranks = [np.empty(0)]
    for rows in chunks(np.arange(len(queries))):
        similarities = queries[rows] @ corpus.T
        matches = np.zeros(similarities.shape, bool)
        query, peer = np.nonzero(search.groups[rows, None] == search.groups)
        matches[query, search.positives[peer]] = True
        counted = np.arange(len(corpus)) != search.skipped[rows, None]
        matches &= counted
        best = similarities.max(axis=1, where=matches, initial=-np.inf, keepdims=True)
        ahead = counted & ~matches & ~(similarities < best - TIE)  # NaN counts as ahead.
        ranks.append(1 + ahead.sum(axis=1)[matches.any(axis=1)])
    return np.concatenate(ranks)
