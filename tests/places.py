"""Where the tests find files."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "data"
# Public files beside the checkout. The tests that read them are skipped where there are none.
PUBLIC_DATA = ROOT.parent / "shared" / "data"
