"""Generation by an SGLang server. Importing this package imports neither torch nor SGLang."""

from stages.backends.sglang.engine import SglangEngine
from stages.backends.sglang.interpreter import check_compilers, check_sglang

__all__ = ["SglangEngine", "check_compilers", "check_sglang"]
