"""Generation by an SGLang server. Importing this package imports neither torch nor SGLang."""

from stages.engines.sglang.engine import SglangEngine
from stages.engines.sglang.interpreter import check_compilers, check_sglang

__all__ = ["SglangEngine", "check_compilers", "check_sglang"]
