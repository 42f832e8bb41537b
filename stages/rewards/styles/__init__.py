"""This package calls reward functions that were written for other systems as those systems call them."""
