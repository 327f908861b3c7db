"""Writes the names of the classes, and scikit-image's cat by Stefan van der Walt, into a folder."""

import runpy
import sys
from pathlib import Path

from PIL import Image
from skimage import data

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
Image.fromarray(data.chelsea()).save(folder / "cat.ppm")
labels = runpy.run_path(str(Path(__file__).parents[1] / "resnet18.py"))["load_labels"]()
(folder / "labels.txt").write_text("".join(f"{labels[str(n)]}\n" for n in range(len(labels))), encoding="utf-8")
