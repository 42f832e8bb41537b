# This machine, as it is found.
{}
