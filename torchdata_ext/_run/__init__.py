"""``torchdata-ext run``: this process becomes the user's program, with ``install()`` in force."""
