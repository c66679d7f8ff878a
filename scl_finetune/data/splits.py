"""Seeded, stratified choices of rows that keep copies and groups together."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

# With fewer rows a class than this, every row is needed for training.
LEAST_ROWS_A_CLASS = 20
KEPT_FOR_TRAINING = 18
MOST_HELD_OUT = 5000
# Of the rows that --shots leaves over, this many validate.
SPARE_ROWS = 1000


def row_hashes(texts: pd.DataFrame) -> np.ndarray:
    # In slices, since pandas makes a Python object of every text that it hashes.
    slices = (texts.iloc[at : at + 65536] for at in range(0, len(texts), 65536))
    return np.concatenate([pd.util.hash_pandas_object(part, index=False, categorize=False) for part in slices])


def text_keys(texts: pd.DataFrame) -> np.ndarray:
    """Equal for copies of a text, whatever their letter case."""
    return row_hashes(texts.filter(["text", "pair"]).apply(lambda column: column.str.lower()))


def units(texts: pd.DataFrame) -> np.ndarray:
    """A number for each row. Rows linked by an equal text or an equal group share it."""
    copies = pd.factorize(text_keys(texts))[0]
    if "group" not in texts:
        return copies
    grouped = (texts["group"] != "").to_numpy()
    groups = pd.factorize(texts["group"][grouped])[0] + len(texts)
    links = coo_array((np.ones(len(groups)), (copies[grouped], groups)), shape=(2 * len(texts),) * 2)
    return pd.factorize(connected_components(links, directed=False)[1][copies])[0]


def default_share(rows: int, classes: int) -> float:
    """A fifth of a small set and a twentieth of a large one, phased in so that 18 rows a class stay for training."""
    if rows < LEAST_ROWS_A_CLASS * classes:
        return 0.0
    wanted = min(rows / 5, max(300, rows / 20, 3 * classes), max(MOST_HELD_OUT, classes))
    return min(wanted, rows - KEPT_FOR_TRAINING * classes) / rows


def _shuffled_units(strata: np.ndarray, unit: np.ndarray, seed: int) -> pd.DataFrame:
    """Each unit's size, its rarest stratum, and the share of that stratum's rows that lie before its middle."""
    rows = pd.DataFrame({"unit": unit, "stratum": strata, "common": np.bincount(strata)[strata]})
    table = rows.sort_values("common", kind="stable").groupby("unit").stratum.agg(["first", "size"])
    table = table.sample(frac=1, random_state=seed)
    sizes = table.groupby("first")["size"]
    return table.assign(place=(sizes.cumsum() - table["size"] / 2) / sizes.transform("sum"))


def hold_out(strata: np.ndarray, unit: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask of about `share` of each class's rows. Every class keeps a row for training."""
    table = _shuffled_units(strata, unit, seed).sort_values("place", kind="stable")
    chosen = table.index[table["size"].cumsum() - table["size"] / 2 < share * len(strata)]
    held = np.isin(unit, chosen)
    emptied = np.setdiff1d(strata, strata[~held])
    return held & ~np.isin(unit, unit[np.isin(strata, emptied)])


def folds(strata: np.ndarray, unit: np.ndarray, count: int, seed: int) -> np.ndarray:
    table = _shuffled_units(strata, unit, seed).sort_values("first", kind="stable")
    return pd.Series(np.arange(len(table)) % count, index=table.index).loc[unit].to_numpy()


def per_class(strata: np.ndarray, most: int, seed: int) -> np.ndarray:
    """The positions of up to `most` rows of each class, in order."""
    return np.sort(
        pd.Series(strata).sample(frac=1, random_state=seed).pipe(lambda rows: rows.groupby(rows).head(most)).index
    )
