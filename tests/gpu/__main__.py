"""`make test-gpu`: `python -m tests.gpu FOLDER` runs both stages, and fails if either does."""

import subprocess
import sys
from pathlib import Path

(folder,) = sys.argv[1:]
stages = {"tests.gpu.quick": Path(folder, "quick.json"), "tests.gpu.rest": folder}
statuses = [subprocess.call([sys.executable, "-m", *stage]) for stage in stages.items()]
sys.exit(int(any(statuses)))
