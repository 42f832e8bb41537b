"""This package calls the rewards that are Python functions or HTTP services, in processes that can be killed."""
