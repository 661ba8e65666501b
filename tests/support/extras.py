"""The libraries that only the campaign's tests use."""

import importlib
import importlib.util

from tests.support.mounts import lacking


def need_library(name):
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        lacking(f"{name}, from the extra test-libraries")
    return importlib.import_module(name)
