NAME = "field"
JOBS = []  # placeholder
