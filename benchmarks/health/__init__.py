"""This benchmark counts the provoked faults that the signs name, and their false alarms on sound runs."""
