"""The on-disk cache of decoded images, scan results and features."""
