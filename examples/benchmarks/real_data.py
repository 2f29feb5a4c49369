"""Real classification data sets: those bundled with scikit-learn, and the LIBSVM and CSV files in a directory."""

import csv
import gzip
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn import datasets
from sklearn.preprocessing import StandardScaler

BUNDLED_LOADERS = {
    "wine": datasets.load_wine,
    "breast cancer": datasets.load_breast_cancer,
    "digits": datasets.load_digits,
}
LIBSVM_SUFFIXES = {".libsvm", ".svm", ".svmlight"}
MAX_DENSE_COLUMN_COUNT = 1000  # the baselines are faster on dense arrays up to about this many columns


def load_datasets(data_directory: Path | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the preprocessed data of each bundled data set, then of each file in `data_directory`."""
    for name, load_bundled in BUNDLED_LOADERS.items():
        yield name, preprocess_dataset(*load_bundled(return_X_y=True))
    if data_directory is None:
        return
    for path in sorted(data_directory.iterdir()):
        uncompressed_path = Path(path.name.removesuffix(".gz"))
        if uncompressed_path.suffix in LIBSVM_SUFFIXES:
            yield uncompressed_path.stem, preprocess_dataset(*datasets.load_svmlight_file(str(path)))
        elif uncompressed_path.suffix == ".csv":
            yield uncompressed_path.stem, preprocess_dataset(*read_csv(path))


def read_csv(path: Path) -> tuple[Any, Any]:
    """Return the numeric features and the labels, which are the last column. A non-numeric first row is a header."""
    open_file = gzip.open if path.suffix == ".gz" else open
    with open_file(path, "rt", newline="") as file:
        table = np.array([row for row in csv.reader(file) if row])
    with suppress(ValueError):
        return table[:, :-1].astype(float), table[:, -1]
    return table[1:, :-1].astype(float), table[1:, -1]


def preprocess_dataset(X: Any, y: Any) -> dict[str, Any]:
    """Standardize `X` unless it is binary, or sparse with many columns, and encode `y` as class indices."""
    if sp.issparse(X) and X.shape[1] > MAX_DENSE_COLUMN_COUNT:
        X = sp.csr_matrix((X.data, X.indices.astype(np.int32), X.indptr.astype(np.int32)), X.shape)
    else:
        X = X.toarray() if sp.issparse(X) else X
        is_binary = np.isin(X, (0, 1)).all()
        X = X if is_binary else StandardScaler().fit_transform(X)
    return {"X": X, "y": np.unique(y, return_inverse=True)[1]}
