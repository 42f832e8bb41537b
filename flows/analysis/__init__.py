"""This package analyses the times of steps, and diagnoses slow ranks and links for the doctor and the report."""
