"""The operations. To add one, write its class in this package and register its kernel."""

from tnlib.compiler.ops.algebra import *  # noqa: F403
from tnlib.compiler.ops.fused import *  # noqa: F403
from tnlib.compiler.ops.movement import *  # noqa: F403
