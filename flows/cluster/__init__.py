"""This package manages Ray: the cluster, its placement groups, and the actors that hold the worker groups."""
