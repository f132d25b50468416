"""Where the tests find files, whichever folder they run from."""

from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
SUPPORT = CHECKOUT / "tests" / "support"
FIXTURES = CHECKOUT / "tests" / "fixtures"
