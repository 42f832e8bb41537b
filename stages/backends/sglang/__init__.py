"""This package generates through an SGLang server. The planner's `support` and `interpreter` import no torch."""
