"""Why a second epoch can be slower than the first."""
