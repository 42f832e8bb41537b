"""Rewards that are not models: Python functions and HTTP services, called in processes that can be killed."""
