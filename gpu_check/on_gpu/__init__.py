"""These modules run in a rank, with torch and a GPU."""
