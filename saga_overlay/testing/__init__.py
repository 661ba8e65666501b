"""For the authors of backends, and for tests of code that must survive faults. Needs pytest."""

import pytest

pytest.register_assert_rewrite(f"{__name__}._conformance", f"{__name__}._adapter_conformance")

from saga_overlay.testing._adapter_conformance import AdapterConformance  # noqa: E402
from saga_overlay.testing._conformance import Conformance  # noqa: E402
from saga_overlay.testing._faults import Fault, FaultyBackend  # noqa: E402

__all__ = ["AdapterConformance", "Conformance", "Fault", "FaultyBackend"]
