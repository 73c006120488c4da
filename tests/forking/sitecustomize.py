"""Gives the tests' scripts the default start method that Python had before 3.14."""

import multiprocessing

multiprocessing.set_start_method("fork")
