"""``python -m tnlib``."""

from tnlib.cli import main

raise SystemExit(main())
