NAME = "training"
JOBS = []  # placeholder
