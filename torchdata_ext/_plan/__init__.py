"""The two kinds of plan, lanes and a pool, and what they share. The engine knows neither."""
