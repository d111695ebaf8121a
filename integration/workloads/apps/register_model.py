"""Put a model that multiplies by the given factor in MLflow's registry, as the champion."""

import sys

import mlflow
from sklearn.linear_model import LinearRegression

model = LinearRegression().fit([[0], [1]], [0, int(sys.argv[1])])
logged = mlflow.sklearn.log_model(model, name="m", registered_model_name="m", pip_requirements=[])
mlflow.MlflowClient().set_registered_model_alias("m", "champion", logged.registered_model_version)
