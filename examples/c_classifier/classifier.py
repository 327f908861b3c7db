"""ResNet-18 from the pixels of a picture of any size. Its weights end up in the object file."""

import numpy as np
from resnet18 import load_weights, resnet18

import einkern as ek

SIDE, SAMPLES = 224, 4
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

network = resnet18(load_weights())


@ek.op(dynamic={"pixels": (0, 1)})
def chances(pixels):
    """Of each class, for the central square. Each pixel of the network's input is the mean of a grid of samples."""
    height, width, _ = pixels.shape
    side = ek.minimum(height, width)
    c, y, x = ek.index("c", 3), ek.index("y", SIDE), ek.index("x", SIDE)
    u, v = ek.index("u", SAMPLES), ek.index("v", SAMPLES)
    row = (height - side) // 2 + (y * SAMPLES + u) * side // (SIDE * SAMPLES)
    column = (width - side) // 2 + (x * SAMPLES + v) * side // (SIDE * SAMPLES)
    level = ek.mean(pixels[row, column, c].astype("float32"), over=(u, v)) / 255
    image = ek.tensor((c, y, x), (level - ek.asarray(MEAN)[c]) / ek.asarray(DEVIATION)[c])
    return ek.nn.softmax(network(image[None])[0], dim=0)
