"""The viewer is a web page over a folder of runs, which only reads."""
