"""`executor=`, on real processes. Its test on Dask is among the integrations."""
