"""A task of lm-eval is a held-out set whose rows are lm-eval's requests, and whose metrics lm-eval computes."""
