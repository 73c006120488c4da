from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture
def pool(nothing_is_left):
    with ProcessPoolExecutor(2) as executor:
        yield executor
