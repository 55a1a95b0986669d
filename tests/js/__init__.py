"""Twin graphs in Python and JS, and what drives them."""

import pytest

pytest.register_assert_rewrite("tests.js.crossing")
