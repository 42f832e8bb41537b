"""The code that runs in a rank, with torch and a GPU."""
