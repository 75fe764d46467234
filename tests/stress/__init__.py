"""Kills, soaks, fuzzing and sweeps. The variable STRESS multiplies kills and soaks."""

import os

STRESS = int(os.environ.get("STRESS") or 1)
