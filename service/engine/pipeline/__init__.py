"""Pipeline parallelism: a model's layers are shared out among processes, called stages. The first runs the engine."""
