"""This package connects Rota to Prefect: its server, the flows and deployments that it shows, and their logs."""
