"""The one import of orjson, as its fork meteorjson.

Every orjson release up to 3.13.0 has flaws that users' data can reach (CVE-2026-111182, CVE-2026-111186 and
CVE-2026-120506), and the fork patches them. Its upkeep ends on 2027-05-31. To go back once orjson is fixed, change
the line below to `import orjson`, and the dependency in pyproject.toml.
"""

import meteorjson as orjson

__all__ = ["orjson"]
