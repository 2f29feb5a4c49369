"""Run a grid search through joblib on a local Dask cluster. To use a remote cluster, pass its address to `Client`."""

import joblib
from dask.distributed import Client, LocalCluster
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cvxcases.estimators import CertifiedSVC

if __name__ == "__main__":
    parameter_grid = {"certifiedsvc__C": [0.1, 1, 10], "certifiedsvc__kernel": ["linear", "rbf"]}
    search = GridSearchCV(make_pipeline(StandardScaler(), CertifiedSVC()), parameter_grid, n_jobs=-1)
    cluster_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "n_workers": 2, "threads_per_worker": 1}
    with LocalCluster(**cluster_options) as cluster, Client(cluster), joblib.parallel_config(backend="dask"):
        search.fit(*load_wine(return_X_y=True))
    print(f"best parameters {search.best_params_}, accuracy {search.best_score_:.3f}")
    print(search.best_estimator_[-1].certificate_)
