"""SiamGAT and CGACD as their authors released them, under the same parameter names."""
