"""The `fast` model: MobileNetV3, graph attention and a small dense head."""
