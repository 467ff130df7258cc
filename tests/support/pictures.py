"""Images to attach, and finding them in what the model is sent."""

import io
import random
from base64 import b64decode

from PIL import Image


def png(side=8):
    """Noise, so that it takes three bytes for each pixel."""
    pixels = random.Random(side).randbytes(3 * side * side)
    Image.frombytes("RGB", (side, side), pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def images_in(request):
    contents = (item["content"] for item in request.body["input"] if item.get("role") == "user")
    urls = (part["image_url"] for parts in contents for part in parts if "image_url" in part)
    return [b64decode(url.partition(",")[2]) for url in urls]
