"""The demo: the same training run under torchdata's reading service and under ours."""
