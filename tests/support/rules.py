"""Picks out requests at the proxy."""

import itertools
from urllib.parse import unquote


def writes(request, name):
    """Whether a request writes the key that ends in ``name``, on S3 or Azure."""
    return request.method in ("PUT", "POST") and request.path.endswith(f"/{name}")


def about(request, text):
    return text in unquote(request.target)


def once(matches, action, *, nth=0):
    """A rule for the ``nth`` request that matches. ``action`` may be a function that gives one."""
    counter = itertools.count()

    def rule(request):
        if matches(request) and next(counter) == nth:
            rule.fired = request
            return action() if callable(action) else action
        return None

    rule.fired = None
    return rule
